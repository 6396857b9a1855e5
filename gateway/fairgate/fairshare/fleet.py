"""A pool's engines: how much they hold together, and which one gets a request.

In order of weight, a request prefers an engine that is healthy, has not failed it yet, is not
cooling down, and has room for it. Among those it takes the one with the longest part of its
prompt, unless that one is clearly busier than the rest; then the least busy.

An opening that many prompts share counts for nothing. It costs each engine one reading, whereas
following it would keep all new conversations on a few engines and leave the other caches empty.
"""

from collections.abc import Collection, Mapping
from fractions import Fraction
from itertools import count
from math import ceil, floor, inf

from fairgate.fairshare.messages import Ask
from fairgate.fairshare.prefixes import PrefixMemory

# An engine is clearly busier above this many times the mean load, plus the slack.
BUSY_FACTOR = 1.25
BUSY_SLACK = 2


class Engine:
    def __init__(self, name: str) -> None:
        self.name = name
        self.resize(Fraction(0), inf)
        self.healthy = True
        self.cooling_until = 0.0
        self.load = 0
        self.own = 0  # the part of the load that is within share
        self.held = 0
        self.prefixes = PrefixMemory()
        self.last_chosen = 0

    def resize(self, part: Fraction, slots: float) -> None:
        self.part = part  # of the pool; none once it has left, with requests still running on it
        self.size = float(part)  # the same, for quick sums
        self.slots = slots

    def busyness(self) -> float:
        """The load that the whole pool would have if every engine were as full as this one."""
        return self.load / self.size

    def crowding(self, weight: int, *, owner: bool) -> int:
        if not owner:
            return self.load + self.held + weight > self.slots
        if self.load + weight <= self.slots:
            return 0
        # An owner can displace a borrower, but would have to wait behind other owners.
        return 1 if self.own + weight <= self.slots else 2


class Fleet:
    def __init__(self, capacities: Mapping[str, int | None], capacity: int | None) -> None:
        self.engines: dict[str, Engine] = {}
        self._choices = count(1)
        self.resize(capacities, capacity)

    def resize(
        self, capacities: Mapping[str, int | None], capacity: int | None, hands: int = 1
    ) -> None:
        """Engines that state no capacity split what the others leave. `capacity` may be none."""
        self._capacity = capacity or 0
        stated = [slots for slots in capacities.values() if slots is not None]
        unstated = len(capacities) - len(stated)
        rest = Fraction(max(self._capacity - sum(stated), 1), unstated or 1)
        total = sum(stated) + rest * unstated
        self.engines = {n: e for n, e in self.engines.items() if e.load or n in capacities}
        for engine in self.engines.values():
            engine.resize(Fraction(0), inf)
        for name, slots in capacities.items():
            part = (slots or rest) / total
            engine = self.engines.setdefault(name, Engine(name))
            engine.resize(part, max(1, ceil(part * capacity) // hands) if capacity else inf)

    def include(self, name: str) -> Engine:
        """One that is not known is taken for one that has left."""
        return self.engines.get(name) or self.engines.setdefault(name, Engine(name))

    def in_service(self) -> list[Engine]:
        """When every check fails, the checks are the likelier fault, and nothing is scaled."""
        engines = [engine for engine in self.engines.values() if engine.part]
        return [engine for engine in engines if engine.healthy] or engines

    def capacity(self) -> int:
        return max(1, floor(self._capacity * sum(each.part for each in self.in_service())))

    def cool(self, name: str, until: float) -> None:
        if name in self.engines:
            self.engines[name].cooling_until = until

    def set_health(self, name: str, healthy: bool) -> None:
        self.engines[name].healthy = healthy
        if not healthy:
            self.engines[name].prefixes.clear()  # it will most likely come back restarted

    def choose(self, ask: Ask, now: float, *, owner: bool, tried: Collection[str] = ()) -> Engine:
        if len(ask.engines) == 1:
            return self.engines[ask.engines[0]]
        engines = [self.engines[name] for name in ask.engines]
        standings = [(not e.healthy, e.name in tried, e.cooling_until > now) for e in engines]
        usable = _best(engines, standings)
        roomy = _best(usable, [engine.crowding(ask.weight, owner=owner) for engine in usable])
        if ask.prefix and len(roomy) > 1:
            roomy = _holding_most(ask, roomy, usable)
        # Ties rotate, or an idle pool would send everything to its first engine.
        chosen = min(roomy, key=lambda engine: (engine.busyness(), engine.last_chosen))
        chosen.last_chosen = next(self._choices)
        chosen.prefixes.remember(ask.prefix)
        return chosen


def _best(engines: list[Engine], marks: list[int] | list[tuple[bool, bool, bool]]) -> list[Engine]:
    best = min(marks)
    return [engine for engine, mark in zip(engines, marks, strict=True) if mark == best]


def _holding_most(ask: Ask, engines: list[Engine], peers: list[Engine]) -> list[Engine]:
    mean = sum(peer.load for peer in peers) / sum(peer.size for peer in peers)
    calm = [e for e in engines if e.load <= BUSY_FACTOR * mean * e.size + BUSY_SLACK]
    matches = [engine.prefixes.match(ask.prefix) for engine in calm]
    if not (longest := max(matches, default=0)):
        return engines
    holders, last = _best(calm, [-match for match in matches]), ask.prefix[longest - 1]
    return engines if any(engine.prefixes.is_common(last) for engine in holders) else holders
