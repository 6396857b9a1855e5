"""What happened in a replay, request by request."""

from dataclasses import dataclass, field
from typing import Literal

from fairgate.sim.replay.workload import Client, Request

Span = tuple[float, float]

# "too_large": for the pool or for an engine's KV cache. "cut_off": cancelled for an owner.
Fate = Literal["answered", "too_large", "queue_full", "queue_timeout", "no_engine", "cut_off"]


@dataclass(slots=True, eq=False)
class Outcome:
    client: Client
    request: Request
    arrived: float
    ended: float = 0.0
    fate: Fate = "answered"
    granted: float | None = None
    first_token: float | None = None
    engine: str | None = None
    borrowed: bool = False
    queued: tuple[Span, ...] = ()  # in the gateway
    running: tuple[Span, ...] = ()  # in a slot of an engine
    discarded: tuple[Span, ...] = ()  # in a slot too, but in a call that was then closed
    reclaims: int = 0  # times that it was paused or closed
    step_seconds: float = 0.0  # reading its prompt, and its even part of the steps that decoded it
    cached_tokens: int = 0
    usage: float = 0.0  # as fair share counts it

    @property
    def wait(self) -> float | None:
        """Until its first token, in the gateway and in the engine."""
        return None if self.first_token is None else self.first_token - self.arrived

    @property
    def longest_pause(self) -> float:
        """The longest that it stood in an engine without a slot."""
        stops = [self.granted or 0.0, *(end for _, end in self.running)]
        gaps = (start - stop for stop, (start, _) in zip(stops, self.running, strict=False))
        return max(gaps, default=0.0)


@dataclass(slots=True)
class History:
    capacity: int  # of the upstreams that are up
    reserved: dict[str, int]  # by organisation
    outcomes: list[Outcome] = field(default_factory=list)  # in order of arrival
    recomputed: list[tuple[float, float]] = field(default_factory=list)  # when, and slot-seconds

    @property
    def end(self) -> float:
        return max((outcome.ended for outcome in self.outcomes), default=0.0)
