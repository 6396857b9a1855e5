"""The scheduler of what is in no pool: nothing waits, and only an engine is chosen."""

from collections.abc import Collection, Iterable

from fairgate.fairshare.fleet import Engine, Fleet
from fairgate.fairshare.messages import Ask, Decision, Grant


class Unshared:
    def __init__(self, engines: Iterable[str]) -> None:
        self._fleet = Fleet(dict.fromkeys(engines), None)
        self._placed: dict[str, Engine] = {}

    def arrive(self, ask: Ask, now: float) -> list[Decision]:
        return [self.move(ask, (), now)]

    def leave(self, ask: Ask, used: float, now: float) -> list[Decision]:
        if engine := self._placed.pop(ask.id, None):
            engine.load -= ask.weight
        return []

    def move(self, ask: Ask, tried: Collection[str], now: float) -> Grant:
        self.leave(ask, 0, now)
        engine = self._placed[ask.id] = self._fleet.choose(ask, now, owner=True, tried=tried)
        engine.load += ask.weight
        return Grant(ask.id, engine.name, int(ask.batch), 0.0)

    def cool(self, engine: str, until: float) -> None:
        self._fleet.engines[engine].cooling_until = until

    def set_health(self, engine: str, healthy: bool, now: float) -> list[Decision]:
        self._fleet.set_health(engine, healthy)
        return []

    def answering(self, ask: Ask) -> None:
        """Nobody is ever reclaimed here, so it makes no difference."""

    def tick(self, now: float) -> list[Decision]:
        return []

    def next_deadline(self) -> float | None:
        return None
