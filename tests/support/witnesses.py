"""Three witnesses of a stretch of load: the engine's totals, the clients' answers, the report."""

import contextlib
import json
import random
import time
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

from tests.support.wire import CHAT, body_for, data_of

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Tally(NamedTuple):
    requests: int
    prompt_tokens: int
    completion_tokens: int


class Answer(NamedTuple):
    id: str
    at: float
    tally: Tally


class Refusal(NamedTuple):
    id: str
    at: float
    status: int  # 200 for a stream that ended with an error event
    code: str


def total(tallies):
    return Tally(*map(sum, zip(Tally(0, 0, 0), *tallies, strict=True)))


def minus(one, other):
    return Tally(*(a - b for a, b in zip(one, other, strict=True)))


@dataclass
class Outcome:
    answers: list[Answer] = field(default_factory=list, repr=False)
    refused: list[Refusal] = field(default_factory=list)
    cut_off: list[Exception] = field(default_factory=list)  # at most one for each client
    killed_at: float = 0
    served: Tally | None = None
    reported: Tally | None = None
    records: list[tuple[str, Tally]] = field(default_factory=list, repr=False)

    @property
    def lost(self):
        """Answers that have no record."""
        stored = dict(self.records)
        return [answer for answer in self.answers if answer.id not in stored]

    @property
    def oldest_lost(self):
        return max((self.killed_at - answer.at for answer in self.lost), default=0)

    @property
    def duplicates(self):
        return len(self.records) - len(dict(self.records))

    def faults(self, refusals=()):
        """Whatever is wrong, leaving aside how old the lost answers were and these error codes."""
        stored, lost = dict(self.records), self.lost
        unexplained = minus(self.served, total([self.reported, *(a.tally for a in lost)]))
        codes = {refusal.code for refusal in self.refused} - set(refusals)
        checks = {
            "nothing was served": not self.answers,
            f"requests were refused: {sorted(codes)}": codes,
            "requests are recorded twice": self.duplicates,
            "the report differs from the records": self.reported != total(stored.values()),
            "a record differs from its answer": any(
                stored.get(answer.id, answer.tally) != answer.tally for answer in self.answers
            ),
            "more is reported than was served": min(unexplained) < 0,
            "more is missing than was in flight": unexplained.requests > len(self.cut_off),
            "something is missing without a kill": not self.killed_at
            and (self.cut_off or lost or self.reported != self.served),
        }
        return [fault for fault, found in checks.items() if found]


def witness(port, key, seed, stop, outcome, tokens=(10, 40), streams=0.0, pause=0.0):
    """A client with one connection and no retries. That part of its requests is streamed."""
    dice = random.Random(seed)
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60)) as http:
        while not stop.wait(pause):
            fields = STREAMED if dice.random() < streams else {}
            body = json.dumps(body_for(CHAT, f"[tokens={dice.randint(*tokens)}]", **fields))
            try:
                http.request("POST", CHAT, body.encode(), {"x-api-key": key})
                response = http.getresponse()
                text = response.read().decode()
                last = data_of(text)[-1] if fields and response.status == 200 else json.loads(text)
            except (OSError, HTTPException, ValueError, IndexError) as error:
                return outcome.cut_off.append(error)
            seen = response.headers["x-request-id"], time.monotonic()
            if usage := last.get("usage"):
                tally = Tally(1, usage["prompt_tokens"], usage["completion_tokens"])
                outcome.answers.append(Answer(*seen, tally))
            else:
                code = last.get("error", {}).get("code", "a seeming success")
                outcome.refused.append(Refusal(*seen, response.status, str(code)))
                stop.wait(0.05)
