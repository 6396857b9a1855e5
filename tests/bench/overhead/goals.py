"""What the gateway must reach. A goal for speed is a ratio to a peer within one run."""

from typing import NamedTuple

from .crowd import STREAMS


class Goal(NamedTuple):
    title: str
    figure: str
    peer: str | None  # without one, the limit is for the figure itself
    limit: float


SMALL_P50 = ("Added p50, small request", "small_added_p50_ms")
GOALS = (
    Goal(*SMALL_P50, "vllm-router", 2),
    Goal(*SMALL_P50, "litellm", 1 / 40),
    Goal("Added p50, 200 KB request", "agent_added_p50_ms", "vllm-router", 1),
    Goal("CPU per streamed event", "event_cpu_us", "vllm-router", 1.25),
    Goal(f"Memory with {STREAMS:,} streams (MB)", "crowd_mb", None, 300),
    Goal(f"Failed of {STREAMS:,} streams", "crowd_failed", None, 0),
    Goal("Not answering at the same time as the rest", "crowd_late", None, 0),
    Goal("Memory, idle (MB)", "idle_mb", None, 100),
    Goal("Time to ready (s)", "ready_s", None, 2),
)


def judge(figures, goals=GOALS):
    return [goal._asdict() | _judge(goal, figures) for goal in goals]


def passed(verdicts):
    """A goal whose peer was left out of the run does not count."""
    return not any(verdict["met"] is False for verdict in verdicts)


def _judge(goal, figures):
    if "fairgate" not in figures or (goal.peer and goal.peer not in figures):
        return {"measured": None, "met": None}
    measured = figures["fairgate"][goal.figure]
    if goal.peer:
        theirs = figures[goal.peer][goal.figure]
        # No proxy is faster than the direct call. A run so noisy that one seems so proves nothing.
        if min(measured, theirs) <= 0:
            return {"measured": None, "met": False}
        measured /= theirs
    return {"measured": measured, "met": measured <= goal.limit}
