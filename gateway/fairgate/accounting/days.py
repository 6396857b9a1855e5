"""Roll-ups and retention work in UTC days. A day is named by its first millisecond."""

from datetime import UTC, datetime, timedelta

DAY_MS = 86_400_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def day_of(time_ms: int) -> int:
    return time_ms - time_ms % DAY_MS


def date_of(time_ms: int) -> str:
    return (_EPOCH + timedelta(milliseconds=time_ms)).date().isoformat()


def ceiling_ms(moment: datetime) -> int:
    return -((_EPOCH - moment) // timedelta(milliseconds=1))
