"""What a request log is told about a request."""

from typing import Protocol

from fairgate.accounting.record import Record


class Transcript(Protocol):
    """It sees what the model sees: with masks, and never the values behind them."""

    def request(self, body: bytes) -> None: ...

    def answer(self, data: bytes) -> None:
        """The whole body, or the next events of a stream."""

    def close(self, record: Record) -> None: ...
