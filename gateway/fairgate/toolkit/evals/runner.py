"""Runs every case on every model, a few at a time."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from fairgate.toolkit.evals.client import CannotRun, Client, Unanswered, Unavailable
from fairgate.toolkit.evals.golden import Case
from fairgate.toolkit.evals.limited import Uncheckable
from fairgate.toolkit.evals.results import Attempt, CaseResult, Run
from fairgate.toolkit.evals.scoring import failures

MAX_ATTEMPTS = 100_000
MAX_ERRORS = 5
KEPT_CHARS = 2000
KEPT_REASONS = 10
REASON_CHARS = 400

NOT_RUN = Attempt("error", reasons=["the run stopped first"])

Job = tuple[Case, Run, CaseResult]


class Runner:
    """Runs a golden set `repeat` times on each model, and collects one `Run` for each."""

    def __init__(self, cases: Sequence[Case], models: Sequence[str | None], repeat: int) -> None:
        now = datetime.now(UTC).replace(microsecond=0)
        self.runs = [
            Run(model, now, [CaseResult(case.name, case.fingerprint, []) for case in cases])
            for model in models
        ]
        self.total = len(cases) * len(models) * repeat
        self._cases = cases
        self._repeat = repeat
        self._errors: list[str] = []

    async def run(self, client: Client, concurrency: int, tick: Callable[[], None]) -> str | None:
        """Fills `runs`. Returns why they are incomplete, if they are."""
        jobs, stopped = self._jobs(), None
        scoring = asyncio.Lock()  # one fork at a time

        async def work() -> None:
            for case, run, result in jobs:
                result.attempts.append(attempt := await _attempt(client, case, run.model, scoring))
                tick()
                if attempt.outcome == "error":
                    self._errors.append(f"{case.name} on {run.label}: {attempt.reasons[0]}")
                    if len(self._errors) >= MAX_ERRORS:
                        raise CannotRun(f"stopped after {MAX_ERRORS} errors; {self._errors[0]}")

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work())
        except* CannotRun as errors:
            stopped = _storable(str(errors.exceptions[0]), KEPT_CHARS)
        for run in self.runs:
            for result in run.cases:
                result.attempts += [NOT_RUN] * (self._repeat - len(result.attempts))
        return stopped or next(iter(self._errors), None)

    def _jobs(self) -> Iterator[Job]:
        # The models take turns, so that a busy spell falls on both.
        for _ in range(self._repeat):
            for number, case in enumerate(self._cases):
                for run in self.runs:
                    yield case, run, run.cases[number]


async def _attempt(client: Client, case: Case, model: str | None, scoring: asyncio.Lock) -> Attempt:
    try:
        answer, seconds = await client.ask(case, model)
        if isinstance(answer, Unanswered):
            reasons = [str(answer)]
        else:
            async with scoring:
                reasons = await failures(case, answer)
    except (Unavailable, Uncheckable) as error:
        return Attempt("error", reasons=[_storable(str(error), REASON_CHARS)])
    attempt = Attempt(
        "failed" if reasons else "passed",
        math.ceil(seconds * 1000),
        [_storable(reason, REASON_CHARS) for reason in reasons[:KEPT_REASONS]],
    )
    if not isinstance(answer, Unanswered):
        said = "\n".join(filter(None, [answer.text, *map(str, answer.calls)]))
        attempt.answer = _storable(said, KEPT_CHARS)
        attempt.served_by = _storable(answer.model, REASON_CHARS)
    return attempt


def shortened(text: str, limit: int) -> str:
    """Cuts the middle out of a long text: conclusions and schemas' complaints come last."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def _storable(text: str, limit: int) -> str:
    # JSON can hold half of a surrogate pair, which no file or terminal can.
    return shortened(text, limit).encode(errors="replace").decode()
