"""Sets the gateway's bill against the engine's own counts.

What is due follows from what the engine and the clients saw, and never from the bill. It is all
that the engine did, less the attempts that ended with no content for a client who still waited.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.system.billing.calls import Call

SIDES = {"read": "prompt_tokens", "written": "completion_tokens"}


@dataclass
class Entry:
    """One call, with the engine's tally of each attempt at it, and its row in the report."""

    call: Call
    attempts: list
    row: dict

    @property
    def owed(self):
        """The attempts that the tenant has to pay for: the last, or none."""
        call, last = self.call, self.attempts[-1:]
        return [] if call.outcome == "failed" and not call.pieces else last

    def done(self, side):
        return sum(attempt[side] for attempt in self.attempts)

    def due(self, side):
        return sum(attempt[side] for attempt in self.owed)

    def billed(self, side):
        return self.row.get(SIDES[side], 0)

    def events(self):
        call, again = self.call, len(self.attempts) > 1
        manner = "streamed" if call.stream else "unstreamed"
        paused = any(attempt["pauses"] for attempt in self.attempts)
        if call.outcome == "finished":
            yield f"finished, {manner}"
            if paused:
                yield "paused and finished"
            if again:
                yield "retried" if call.scene == "retry" else "cancelled and queued again"
        elif call.outcome == "failed" and self.done("written"):
            if call.scene == "restart":
                yield f"cut by a restart, {manner}"
            elif call.scene == "cancel" and call.pieces:
                yield "cancelled in mid-stream"
        elif call.outcome == "left" and self.attempts:
            if paused:
                yield "timed out after a pause"
            if not self.done("read"):
                yield "timed out in the engine's queue"
                if "tools" in call.body:
                    yield "timed out in the engine's queue, with tools"
            elif not self.done("written"):
                yield "left while its prompt was read"
            elif self.done("written"):
                yield "disconnected" if call.stream else "timed out while written"
                if "tools" in call.body:
                    yield "timed out while written, with tools"

    def __str__(self):
        call = self.call
        manner = "streamed" if call.stream else "unstreamed"
        counts = [f"{side} {self.due(side)}, billed {self.billed(side)}" for side in SIDES]
        about = f"{call.tag} {call.tenant} {call.scene} {call.path} {manner} {call.outcome}"
        return f"{about}: {'; '.join(counts)}"


class Books:
    def __init__(self, calls, tallies, gateway, events):
        attempts = defaultdict(list)
        for tally in sorted(tallies, key=lambda tally: tally["ended"]):
            attempts[re.search(r"call\d+x", tally["prompt_end"])[0]].append(tally)
        since = {"from": "2000-01-01"}
        rows = {row["tag"]: row for row in gateway.spend(group_by="tag", **since)}
        self.bills = {row["org"]: row for row in gateway.spend(group_by="org", **since)}
        self.entries = [Entry(call, attempts[call.tag], rows.get(call.tag, {})) for call in calls]
        self.events = events + Counter(event for each in self.entries for event in each.events())
        self.missed = []  # events that the run was to cause, and did not

    def salts(self):
        """The engine's names for the tenants, as (tenant, cache salt)."""
        return {(each.call.tenant, a["salt"]) for each in self.entries for a in each.attempts}

    def lines(self):
        """Yields the tenant, the side, the engine's count, what is due of it, and the bill."""
        for tenant in sorted({each.call.tenant for each in self.entries}):
            own = [each for each in self.entries if each.call.tenant == tenant]
            for side, column in SIDES.items():
                done, due = sum(e.done(side) for e in own), sum(e.due(side) for e in own)
                yield tenant, side, done, due, self.bills[tenant][column]

    def wrong(self, tokens=0):
        """The calls whose bill is off by more than so many tokens."""
        return [e for e in self.entries if any(abs(e.billed(s) - e.due(s)) > tokens for s in SIDES)]

    def __str__(self):
        table = ["tenant  tokens    engine  cut off   billed    error"]
        table += [
            f"{tenant:8}{side:8}{done:8}{done - due:9}{billed:9}{billed / due - 1:+9.2%}"
            for tenant, side, done, due, billed in self.lines()
        ]
        events = [f"{count:4} {event}" for event, count in sorted(self.events.items())]
        calls = f"{len(self.entries)} calls; off by more than 3 tokens:"
        return "\n".join(["", *table, *events, calls, *map(str, self.wrong(3))])
