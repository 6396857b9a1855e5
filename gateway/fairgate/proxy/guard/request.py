"""Checks a request before a model sees it: first the maskers, then classifiers on the result."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate, chain

from msgspec.json import decode
from msgspec.structs import replace

from fairgate.infra.config.schema.guardrails import Unreadable
from fairgate.proxy.guard.checker import Checker, conversation, offload
from fairgate.proxy.guard.json_masking import Edit, json_safe_edits
from fairgate.proxy.guard.placeholders import Placeholders, masked
from fairgate.proxy.guard.plans import GuardPlan, StageGuardrails
from fairgate.proxy.guard.scan import TextFindings
from fairgate.proxy.guard.texts import RequestTexts, TextSlot
from fairgate.wire.call import Call
from fairgate.wire.contracts.guardrails import Message
from fairgate.wire.endpoints import Endpoint
from fairgate.wire.errors import OVERFLOW, ApiError
from fairgate.wire.json import Object, encode
from fairgate.wire.rewrite import encoded

# Joining parts can glue a word to a whole value. Up to this many such characters stay unmasked.
MAX_GLUED_CHARS = 16

# Called with the masked request, before any classifier. Says whether a guard model may be called.
MaySpend = Callable[[Call], Awaitable[bool]]

# The errors that are in an upstream's own words.
_UPSTREAM_WORDED = ("invalid_request", OVERFLOW)
_WITHHELD = "The upstream refused the request. Guardrails withheld why."


class RequestGuard:
    """The guardrails of one request. It checks the request, and keeps what its answer's check
    needs.
    """

    def __init__(self, plan: GuardPlan, checker: Checker, endpoint: Endpoint) -> None:
        self.plan = plan
        self.checker = checker
        self.endpoint = endpoint
        self.messages: list[Message] = []
        self.values: dict[str, str] = {}  # to restore, by placeholder

    async def check(self, call: Call, may_spend: MaySpend | None = None) -> Call:
        """Returns the call with its texts masked, or the same object if nothing is masked."""
        self.checker.decisions.begin()
        try:
            needed = self.plan.pre.all or self.plan.post.classifiers
            return await self._check(call, may_spend) if needed else call
        finally:
            self.checker.decisions.close(self.plan.pre)

    async def mask_error(self, error: ApiError) -> ApiError:
        """Masks an upstream's refusal, since it can quote the prompt or the output."""
        if error.code not in _UPSTREAM_WORDED or not self.plan.post.maskers:
            return error
        checks = StageGuardrails("post", list(self.plan.post.maskers.values()))
        words = [error.message, error.param or ""]
        try:
            await self.checker.mask(checks, [TextSlot(words, n) for n in (0, 1) if words[n]], 0)
        except ApiError:
            words = [_WITHHELD, ""]
        finally:
            self.checker.decisions.close(checks)
        return ApiError(error.status, error.code, words[0], param=words[1] or None)

    async def _check(self, call: Call, may_spend: MaySpend | None) -> Call:
        checks, checker = self.plan.pre, self.checker
        bodies = call.public, encode(call.extras), encode(call.opted_in)
        # Many small values are more work than their bytes say.
        size = sum(len(each) + 32 * each.count(b",") + 128 * each.count(b"{") for each in bodies)
        request, groups = RequestTexts(self.endpoint, self._unreadable), list[Object]()

        def read() -> None:
            for body in bodies:
                groups.append(decode(body))
                request.read(groups[-1])

        await offload(size, read)
        changed = request.stripped
        if checks.maskers:
            found = await self._find(request, size)
            changed |= await offload(size, lambda: self._mask(request, found))
        if changed:
            extras, opted_in = map(encoded, groups[1:])
            call = replace(call, public=encode(groups[0]), extras=extras, opted_in=opted_in)
        # Counting tokens is free, as a cached answer is, so neither runs up a guard model's bill.
        spends = not (checks.classifiers and may_spend) or await may_spend(call)
        spends = spends and self.endpoint.usage is not None
        classifiers = [each for each in checks.classifiers if spends or not each.model]
        if classifiers or self.plan.post.classifiers:
            self.messages = await offload(
                size, lambda: conversation(request.others + request.slots)
            )
        if classifiers:
            await checker.judge(checks, classifiers, self.messages)
        return call

    def _unreadable(self, what: str, place: str, fixed: bool) -> Unreadable:
        return self.checker.unreadable(self.plan.pre, what, place, fixed=fixed)

    async def _find(self, request: RequestTexts, size: int) -> dict[TextSlot, TextFindings]:
        slots = request.slots + request.others
        joined = await offload(
            size, lambda: ["".join(part.text for part in parts) for parts in request.joined]
        )
        texts = chain((slot.text for slot in slots), joined)
        findings = await self.checker.find(self.plan.pre, texts, size)

        def by_slot() -> dict[TextSlot, TextFindings]:
            found = {slot: findings[slot.text] for slot in slots}
            for parts, text in zip(request.joined, joined, strict=True):
                if findings[text].counts:
                    _add_joined(found, parts, findings[text])
            return found

        return await offload(size, by_slot)

    def _mask(self, request: RequestTexts, found: dict[TextSlot, TextFindings]) -> bool:
        """Masks the request in place, and returns whether that changed it."""
        checks, checker = self.plan.pre, self.checker
        repeats = Counter(each.counts for each in found.values())
        blocking = [counts for counts, n in repeats.items() if checker.count(checks, counts, n)]
        if blocking:
            first = next(slot for slot, each in found.items() if each.counts == blocking[0])
            checker.decisions.enforce("pre", first.place)
        placeholders = Placeholders(checks.restored) if checks.restored else None
        altered: set[int] = set()
        for slot, (edits, _) in found.items():
            if placeholders and slot.role in ("assistant", "tool"):
                edits = placeholders.with_known(slot.text, edits)
            if edits or placeholders:
                # Thinking is never restored, so its placeholders are our own from earlier turns.
                text = masked(slot.text, edits, placeholders, renumber=not slot.is_thinking)
                if text != slot.text:
                    slot.put(text)
                    altered.add(id(slot.holder))
        _drop_signed(request, altered)
        self.values = placeholders.values if placeholders else {}
        return bool(altered)


def _add_joined(
    found: dict[TextSlot, TextFindings], parts: Sequence[TextSlot], joined: TextFindings
) -> None:
    """Adds to the findings of a message's `parts` what only their joined text shows.

    Some chat templates put nothing between the parts, and others a line break. So the parts are
    searched both one by one and joined, and each piece of a value is masked in its own part.
    """
    starts = list(accumulate((len(part.text) for part in parts), initial=0))
    hidden = bytearray(starts[-1])
    uncounted = Counter(dict(joined.counts))
    for part, start in zip(parts, starts, strict=False):
        uncounted.subtract(dict(found[part].counts))
        for edit in found[part].edits:
            hidden[start + edit.start : start + edit.end] = b"\1" * (edit.end - edit.start)
    pieces: dict[TextSlot, list[Edit]] = {}
    for edit in joined.edits:
        left = hidden.count(0, edit.start, edit.end)
        if left > MAX_GLUED_CHARS or left == edit.end - edit.start:
            for index in range(bisect_right(starts, edit.start) - 1, bisect_left(starts, edit.end)):
                part, start = parts[index], starts[index]
                piece = edit._replace(start=edit.start - start, end=edit.end - start)
                pieces.setdefault(part, []).append(piece)
    for part, spans in pieces.items():
        found[part] = found[part]._replace(
            edits=json_safe_edits(part.text, [*found[part].edits, *spans])
        )
    first = found[parts[0]]
    found[parts[0]] = first._replace(counts=(*first.counts, *(+uncounted).items()))


def _drop_signed(request: RequestTexts, altered: set[int]) -> None:
    """Removes the signed blocks that masking changed, as their signatures no longer hold."""
    dropped = altered & {id(block) for _, block in request.signed}
    for blocks in {
        id(each): each for each, block in request.signed if id(block) in dropped
    }.values():
        kept = [block for block in blocks if id(block) not in dropped]
        blocks[:] = kept or [{"type": "text", "text": "[THINKING]"}]
