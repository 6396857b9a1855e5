"""One request's dealings with the sidecar. A call that fails is never taken for a clean text.

Findings by content hash, so that an agent's history is scanned once. No text is kept.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain
from time import monotonic, time
from typing import TypeVar

from fairgate.infra.config.schema import MIB
from fairgate.infra.config.schema.guardrails import Guardrail, Unreadable
from fairgate.infra.sidecars.client import SidecarClient, SidecarError
from fairgate.proxy.guard.decisions import Decisions, DecisionSinks
from fairgate.proxy.guard.escapes import View
from fairgate.proxy.guard.placeholders import masked
from fairgate.proxy.guard.plans import Checks, unavailable
from fairgate.proxy.guard.scan import CLEAN, Counts, Findings, Scan
from fairgate.proxy.guard.texts import TextSlot
from fairgate.proxy.guard.tickets import GuardTickets
from fairgate.tenancy.callers import Caller
from fairgate.wire.contracts import guardrails as api
from fairgate.wire.errors import ApiError

# Of texts and edits together, in each of two generations.
MAX_WEIGHT = 100_000


class FindingsCache:
    """What is used moves to the young generation; when that is full, the old one goes.

    Each step is one dictionary operation, so a large request's thread may use it too.
    """

    def __init__(self) -> None:
        self._secret = os.urandom(16)  # a phone number's plain hash would give it away
        self._young: dict[bytes, Findings] = {}
        self._old: dict[bytes, Findings] = {}
        self._weight = 0

    def keyer(self, *scope: str) -> Callable[[str], bytes]:
        start = sha256(self._secret + repr(scope).encode())

        def key(text: str) -> bytes:
            digest = start.copy()
            digest.update(text.encode())
            return digest.digest()

        return key

    def get(self, key: bytes) -> Findings | None:
        if (findings := self._young.get(key)) is None and (findings := self._old.get(key)):
            self.put(key, findings)
        return findings

    def put(self, key: bytes, findings: Findings) -> None:
        weight = 1 + len(findings.edits) + len(findings.counts)
        if weight > MAX_WEIGHT:
            return
        if self._weight + weight > MAX_WEIGHT:
            self._old, self._young, self._weight = self._young, {}, 0
        self._young[key] = findings
        self._weight += weight


# Work on more characters than this leaves the event loop.
INLINE_CHARS = 512 * 1024
MAX_CALL_CHARS = MIB
MAX_CALL_TEXTS = 4096

T = TypeVar("T")
# Not the default ones, which name look-ups and reloads wait for.
_THREADS = ThreadPoolExecutor(4, "guard")


@dataclass
class Services:
    sidecar: SidecarClient
    books: DecisionSinks
    gateway_url: Callable[[], Awaitable[str]]
    tickets: GuardTickets
    memory: FindingsCache


async def aside(size: int, work: Callable[[], T]) -> T:
    if size <= INLINE_CHARS:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


class Review:
    def __init__(self, services: Services, caller: Caller, scope: str, tally: Decisions) -> None:
        self.tally = tally
        self._services = services
        self._memory = services.memory  # a reload replaces it, with the guardrails
        self._caller = caller
        self._scope = scope
        self._complete = True  # every masker has read every text

    def unreadable(self, checks: Checks, what: str, place: str, *, fixed: bool) -> Unreadable:
        """Raises if it is refused, as it is when it should be stripped and is `fixed` in place."""
        if (guardrail := checks.strictest) is None:
            return "allow"
        if guardrail.unreadable == "refuse" or (fixed and guardrail.unreadable == "strip"):
            self.tally.found(guardrail.name, "block", "unreadable")
            message = f"The guardrail {guardrail.name} cannot read {what} in {place}."
            raise ApiError(400, "guardrail_unreadable", message, param=place)
        action = "mask" if guardrail.unreadable == "strip" else "allow"
        self.tally.found(guardrail.name, action, "unreadable")
        return guardrail.unreadable

    async def mask(
        self, checks: Checks, slots: Sequence[TextSlot], size: int, spared: Collection[str] = ()
    ) -> None:
        """With plain masks, in place. What the `spared` guardrails would mask is only logged."""
        findings = await self.find(checks, (slot.text for slot in slots), size)

        def apply() -> None:
            for slot in slots:
                found = findings[slot.text]
                self.count(checks, found.counts, spared=spared)
                if edits := [edit for edit in found.edits if edit.guardrail not in spared]:
                    slot.put(masked(slot.text, edits))

        await aside(size, apply)
        self.tally.enforce(checks.stage)

    async def find(self, checks: Checks, texts: Iterable[str], size: int) -> dict[str, Findings]:
        """The findings of each whole text. Only those that the scope has not sent are scanned."""
        memory, key = self._memory, self._memory.keyer(self._scope, *checks.maskers)
        findings: dict[str, Findings] = {}
        new: dict[str, bytes] = {}

        def recall() -> list[Scan]:
            for text in dict.fromkeys(texts):
                if known := memory.get(digest := key(text)):
                    findings[text] = known
                else:
                    new[text] = digest
            return [Scan(checks, text, closed=True) for text in new]

        def learn() -> None:
            for (text, digest), (_, found) in zip(new.items(), released, strict=True):
                findings[text] = found
                if self._complete:
                    memory.put(digest, found)

        scans = await aside(size, recall)
        self._services.books.texts[("cache",)] += len(findings)
        self._services.books.texts[("sidecar",)] += len(new)
        released = await self.advance(checks, scans)
        await aside(size if new else 0, learn)
        return findings

    async def advance(self, checks: Checks, scans: Sequence[Scan]) -> list[tuple[str, Findings]]:
        released = []
        for batch in _batches(scans):
            released += await self._advance(checks, batch)
        return released

    async def _advance(self, checks: Checks, scans: list[Scan]) -> list[tuple[str, Findings]]:
        if not checks.maskers:
            released = [(scan.held, CLEAN) for scan in scans]
            for scan in scans:
                scan.held = ""
            return released
        # Each escape, text and span is as much work as that many plain characters.
        size = sum(len(scan.held) + 100 * scan.held.count("\\") + 500 for scan in scans)
        asked = await aside(size, lambda: [scan.ask() for scan in scans])
        found = await self._find(checks, list(checks.maskers.values()), list(chain(*asked)))
        size += 500 * sum(len(each.spans) for each in found)
        answers = iter(found)
        pairs = zip(scans, asked, strict=True)
        return await aside(size, lambda: [s.hear([next(answers) for _ in a]) for s, a in pairs])

    async def _find(
        self, checks: Checks, maskers: list[Guardrail], texts: list[api.Text]
    ) -> list[api.Found]:
        if not maskers:
            return [api.Found([], len(text.text)) for text in texts]
        names, timeout = [each.name for each in maskers], max(each.timeout for each in maskers)
        message = api.FindRequest(names, texts, timeout, self._caller.team)
        try:
            answer = await self._call(checks, names, api.FIND, message, api.FindReply)
            if len(answer.texts) != len(texts) or not all(
                _fits(text, found, names) for text, found in zip(texts, answer.texts, strict=True)
            ):
                raise SidecarError("its answer does not fit the texts", code="bad_answer")
        except SidecarError as error:
            strict = [each for each in maskers if each.on_error == "block"]
            if strict == maskers:
                raise self.failure(maskers, error.code) from None
            # The fault may be with one that is allowed to fail.
            self._complete = False
            for each in maskers:
                if each not in strict:
                    self.tally.failed(each, error.code, closed=False)
            return await self._find(checks, strict, texts)
        return answer.texts

    async def judge(
        self,
        checks: Checks,
        classifiers: Sequence[Guardrail],
        messages: list[api.Message],
        completion: str = "",
    ) -> None:
        async def ask(guardrail: Guardrail) -> SidecarError | None:
            name, timeout, way = guardrail.name, guardrail.timeout, await self._way(guardrail)
            message = api.JudgeRequest(
                name, checks.stage, messages, completion, timeout, self._scope, way
            )
            try:
                verdict = await self._call(checks, [name], api.JUDGE, message, api.Verdict)
            except SidecarError as error:
                self._services.books.count_check(name, None)
                return error
            self._services.books.count_check(name, verdict)
            for category in verdict.categories:
                self.tally.judged(name, verdict.action or guardrail.action_for(category), category)
            return None

        errors = await asyncio.gather(*map(ask, classifiers))
        failure = None
        for guardrail, error in zip(classifiers, errors, strict=True):
            if error and guardrail.on_error == "allow":
                self.tally.failed(guardrail, error.code, closed=False)
            elif error:
                failure = self.failure([guardrail], error.code)
        self.tally.enforce(checks.stage)
        if failure:
            raise failure

    def count(
        self, checks: Checks, counts: Counts, times: int = 1, spared: Collection[str] = ()
    ) -> bool:
        """Whether one of them blocks."""
        blocks = False
        for (guardrail, category), count in counts:
            action = checks.treatment(guardrail, category)
            action = "log" if action == "mask" and guardrail in spared else action
            self.tally.found(guardrail, action, category, count * times)
            blocks |= action == "block"
        return blocks

    def failure(self, guardrails: Sequence[Guardrail], reason: str) -> ApiError:
        for each in guardrails:
            self.tally.failed(each, reason, closed=True)
        names = ", ".join(each.name for each in guardrails)
        return unavailable(f"The guardrail {names} could not check the text ({reason}).")

    async def _way(self, guardrail: Guardrail) -> api.ModelAccess | None:
        if guardrail.model is None:
            return None
        url, until = await self._services.gateway_url(), time() + guardrail.timeout
        return api.ModelAccess(
            url, self._services.tickets.issue(self._caller, guardrail.model, until)
        )

    async def _call(
        self,
        checks: Checks,
        names: list[str],
        path: str,
        message: api.FindRequest | api.JudgeRequest,
        answer: type[T],
    ) -> T:
        started = monotonic()
        try:
            with self.tally.trace.call(checks, names) as span:
                said = await self._services.sidecar.call(
                    path, message, answer, timeout=message.timeout
                )
                if isinstance(said, api.Verdict):
                    span.set({"fairgate.guardrail.categories": said.categories})
                return said
        finally:
            for name in names:
                self._services.books.seconds.observe((name, checks.stage), monotonic() - started)


def conversation(slots: Sequence[TextSlot]) -> list[api.Message]:
    """The masked texts as classifiers get them: decoded, and joined message by message."""
    turns: dict[tuple[str, str], list[str]] = {}
    for slot in slots:
        if slot.role:
            turns.setdefault((slot.place, slot.role), []).append(View(slot.text).text)
    return [api.Message(role, "\n".join(texts)) for (_, role), texts in turns.items()]


def _batches(scans: Sequence[Scan]) -> Iterator[list[Scan]]:
    batch: list[Scan] = []
    size = 0
    for scan in scans:
        if batch and (size + len(scan.held) > MAX_CALL_CHARS or len(batch) == MAX_CALL_TEXTS):
            yield batch
            batch, size = [], 0
        batch.append(scan)
        size += len(scan.held)
    if batch:
        yield batch


def _fits(text: api.Text, found: api.Found, guardrails: list[str]) -> bool:
    least = text.start if text.growing else len(text.text)
    return least <= found.settled <= len(text.text) and all(
        text.start <= span.start < span.end <= found.settled and span.guardrail in guardrails
        for span in found.spans
    )
