"""The scheduler for models that are in no pool: nothing waits, and it only picks an engine."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from fairgate.admission.fairshare.fleet import Engine, Fleet
from fairgate.admission.fairshare.messages import Ask, Decision, Grant


class UnpooledScheduler:
    """Has the methods of `Scheduler` that a lease calls, and grants every request at once."""

    def __init__(self) -> None:
        self._fleet = Fleet({}, None)
        self._routes: Mapping[str, tuple[str, ...]] = {}
        self._placed: dict[str, Engine] = {}

    def configure(self, routes: Mapping[str, tuple[str, ...]], down: Collection[str]) -> None:
        self._routes = routes
        engines = {engine: None for route in routes.values() for engine in route}
        self._fleet.resize(engines, None)
        for name in engines:
            self._fleet.set_health(name, name not in down)

    def arrive(self, ask: Ask, now: float) -> list[Decision]:
        return [self._place(ask, (), now)]

    def leave(self, ask: Ask, used: float, now: float) -> list[Decision]:
        if engine := self._placed.pop(ask.id, None):
            engine.load -= ask.weight
        return []

    def move(self, ask: Ask, tried: Collection[str], now: float) -> Grant:
        engines = self._routes.get(ask.model) or (self._placed[ask.id].name,)
        self.leave(ask, 0, now)
        return self._place(replace(ask, engines=engines), tried, now)

    def cool(self, engine: str, until: float) -> None:
        self._fleet.cool(engine, until)

    def set_health(self, engine: str, healthy: bool, now: float) -> list[Decision]:
        if engine in self._fleet.engines:
            self._fleet.set_health(engine, healthy)
        return []

    def answering(self, ask: Ask) -> None:
        """Does nothing, since no request is reclaimed here."""

    def progress(self, ask: Ask, *, flowing: bool) -> None:
        """Does nothing, since no request is reclaimed here."""

    def tick(self, now: float) -> list[Decision]:
        return []

    def next_deadline(self) -> float | None:
        return None

    def _place(self, ask: Ask, tried: Collection[str], now: float) -> Grant:
        engine = self._placed[ask.id] = self._fleet.choose(ask, now, owner=True, tried=tried)
        engine.load += ask.weight
        return Grant(ask.id, engine.name, int(ask.batch), 0.0)
