"""What a scheduler step did, and how long that takes."""

from dataclasses import dataclass, field

from fairgate.sim.engine.sequence import Sequence


@dataclass(slots=True)
class Step:
    """One step, or `count` steps in which nothing happened but decoding."""

    count: int = 1
    admitted: list[Sequence] = field(default_factory=list)  # resumed sequences too
    produced: list[Sequence] = field(default_factory=list)  # each gained `count` tokens
    finished: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    reclaimed: int = 0  # how many of the preempted were paused by the rules of the class
    read: dict[Sequence, int] = field(default_factory=dict)  # prompt tokens
    prefill_tokens: int = 0
    recomputed_tokens: int = 0  # the part of the prefill that a preemption had thrown away


@dataclass(frozen=True, slots=True)
class Timing:
    """Decoding is bound by memory, so its cost ignores the batch size. Prefill is paid by token."""

    step_seconds: float = 0.02
    prefill_seconds_per_token: float = 0.00002

    def seconds(self, step: Step) -> float:
        return step.count * self.step_seconds + step.prefill_tokens * self.prefill_seconds_per_token
