"""Reserved slots that have just been freed.

An agent leaves a few milliseconds between one call and the next. Lending its slot in that gap
would mean reclaiming it at once, so the slot is kept from borrowers for a moment.
"""

from collections import OrderedDict, defaultdict

from msgspec import Struct

from fairgate.fairshare.accounts import Org
from fairgate.fairshare.fleet import Engine

HOLD_SECONDS = 0.25


class _Hold(Struct, eq=False, gc=False):
    org: Org
    engine: Engine
    slots: int
    until: float


class Holds:
    def __init__(self) -> None:
        self.slots = 0
        self._all: OrderedDict[_Hold, None] = OrderedDict()  # oldest first
        self._by_org: dict[Org, dict[_Hold, None]] = defaultdict(dict)

    def add(self, org: Org, engine: Engine, slots: int, now: float) -> None:
        hold = _Hold(org, engine, slots, now + HOLD_SECONDS)
        self._all[hold] = self._by_org[org][hold] = None
        self.slots += slots
        engine.held += slots

    def use(self, org: Org, engine: Engine, slots: int) -> None:
        """The organisation has taken reserved slots on this engine."""
        holds = self._by_org[org]
        while holds and slots:
            # The newest, or steady traffic would keep a departed client's slot held for ever.
            hold = next(reversed(holds))
            if engine.held and hold.engine is not engine:
                hold = next((each for each in reversed(holds) if each.engine is engine), hold)
            taken = min(slots, hold.slots)
            self._shrink(hold, taken)
            slots -= taken

    def next_expiry(self) -> float | None:
        return next(iter(self._all)).until if self._all else None

    def expire(self, now: float) -> None:
        while self._all and (hold := next(iter(self._all))).until <= now:
            self._shrink(hold, hold.slots)

    def _shrink(self, hold: _Hold, slots: int) -> None:
        hold.slots -= slots
        hold.engine.held -= slots
        self.slots -= slots
        if not hold.slots:
            del self._all[hold], self._by_org[hold.org][hold]
