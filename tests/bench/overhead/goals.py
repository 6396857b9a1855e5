"""What the gateway must reach. Each goal is a ratio within one run, never an absolute time."""

from typing import NamedTuple


class Goal(NamedTuple):
    title: str
    figure: str
    peer: str
    limit: float
    # Only a required goal sets the exit code.
    required: bool = False


SMALL_P50 = ("Added p50, small request", "small_added_p50_ms")
GOALS = (
    Goal(*SMALL_P50, "vllm-router", 3, required=True),
    Goal(*SMALL_P50, "vllm-router", 2),
    Goal(*SMALL_P50, "litellm", 1 / 40),
    Goal("Added p50, 200 KB request", "agent_added_p50_ms", "vllm-router", 1),
    Goal("CPU per streamed event", "event_cpu_us", "vllm-router", 1.25),
)


def judge(figures):
    return [_judge(goal, figures) for goal in GOALS]


def passed(verdicts):
    return not any(verdict["required"] and verdict["met"] is False for verdict in verdicts)


def _judge(goal, figures):
    verdict = goal._asdict() | {"ratio": None, "met": None}
    if "fairgate" not in figures or goal.peer not in figures:
        return verdict
    ours, theirs = figures["fairgate"][goal.figure], figures[goal.peer][goal.figure]
    # No proxy is faster than the direct call. A run so noisy that one seems to be proves nothing.
    if min(ours, theirs) <= 0:
        return verdict | {"met": False}
    return verdict | {"ratio": ours / theirs, "met": ours / theirs <= goal.limit}
