"""The check of a request before a model sees it: maskers, then classifiers on what they left.

Values that are cut between the text parts of one message.

Some chat templates put nothing between the parts, and others a line break. So the parts are
searched both one by one and joined, and each piece of a value is masked in its own part.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate, chain

from msgspec.json import decode
from msgspec.structs import replace

from fairgate.infra.config.schema.guardrails import Unreadable
from fairgate.proxy.guard.json_masking import Edit, fitted
from fairgate.proxy.guard.placeholders import Placeholders, masked
from fairgate.proxy.guard.plans import Checks, GuardPlan
from fairgate.proxy.guard.review import Review, aside, conversation
from fairgate.proxy.guard.scan import Findings
from fairgate.proxy.guard.texts import Prompt, TextSlot
from fairgate.wire.call import Call
from fairgate.wire.contracts.guardrails import Message
from fairgate.wire.endpoints import Endpoint
from fairgate.wire.errors import OVERFLOW, ApiError
from fairgate.wire.json import Object, encode
from fairgate.wire.rewrite import encoded

# Joining glues a neighbouring word to a value that is whole. So little is no piece of it.
MAX_GLUED_CHARS = 16


def add_joined(
    found: dict[TextSlot, Findings], parts: Sequence[TextSlot], joined: Findings
) -> None:
    """Adds to the findings of `parts` what only their joined text shows."""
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
        found[part] = found[part]._replace(edits=fitted(part.text, [*found[part].edits, *spans]))
    first = found[parts[0]]
    found[parts[0]] = first._replace(counts=(*first.counts, *(+uncounted).items()))


# Asked with the masked request, before any classifier: whether a guard model may be called.
MaySpend = Callable[[Call], Awaitable[bool]]

# The errors that are in an upstream's own words.
_QUOTED = ("invalid_request", OVERFLOW)
_WITHHELD = "The upstream refused the request. Guardrails withheld why."


class Screening:
    """It also keeps what the check of the answer needs."""

    def __init__(self, plan: GuardPlan, review: Review, endpoint: Endpoint) -> None:
        self.plan = plan
        self.review = review
        self.endpoint = endpoint
        self.messages: list[Message] = []
        self.values: dict[str, str] = {}  # to restore, by placeholder

    async def check(self, call: Call, may_spend: MaySpend | None = None) -> Call:
        """Gives the same `call` if there is nothing to mask."""
        self.review.tally.begin()
        try:
            needed = self.plan.pre.all or self.plan.post.classifiers
            return await self._check(call, may_spend) if needed else call
        finally:
            self.review.tally.close(self.plan.pre)

    async def checked(self, error: ApiError) -> ApiError:
        """An upstream's refusal can quote the prompt or the output, so it is masked as they are."""
        if error.code not in _QUOTED or not self.plan.post.maskers:
            return error
        checks = Checks("post", list(self.plan.post.maskers.values()))
        words = [error.message, error.param or ""]
        try:
            await self.review.mask(checks, [TextSlot(words, n) for n in (0, 1) if words[n]], 0)
        except ApiError:
            words = [_WITHHELD, ""]
        finally:
            self.review.tally.close(checks)
        return ApiError(error.status, error.code, words[0], param=words[1] or None)

    async def _check(self, call: Call, may_spend: MaySpend | None) -> Call:
        checks, review = self.plan.pre, self.review
        bodies = call.public, encode(call.extras), encode(call.opted_in)
        # Many small values are more work than their bytes say.
        size = sum(len(each) + 32 * each.count(b",") + 128 * each.count(b"{") for each in bodies)
        prompt, groups = Prompt(self.endpoint, self._unreadable), list[Object]()

        def read() -> None:
            for body in bodies:
                groups.append(decode(body))
                prompt.read(groups[-1])

        await aside(size, read)
        changed = prompt.stripped
        if checks.maskers:
            found = await self._find(prompt, size)
            changed |= await aside(size, lambda: self._mask(prompt, found))
        if changed:
            extras, opted_in = map(encoded, groups[1:])
            call = replace(call, public=encode(groups[0]), extras=extras, opted_in=opted_in)
        # Counting tokens is free, as a cached answer is, so neither runs up a guard model's bill.
        spends = not (checks.classifiers and may_spend) or await may_spend(call)
        spends = spends and self.endpoint.usage is not None
        classifiers = [each for each in checks.classifiers if spends or not each.model]
        if classifiers or self.plan.post.classifiers:
            self.messages = await aside(size, lambda: conversation(prompt.asides + prompt.slots))
        if classifiers:
            await review.judge(checks, classifiers, self.messages)
        return call

    def _unreadable(self, what: str, place: str, fixed: bool) -> Unreadable:
        return self.review.unreadable(self.plan.pre, what, place, fixed=fixed)

    async def _find(self, prompt: Prompt, size: int) -> dict[TextSlot, Findings]:
        slots = prompt.slots + prompt.asides
        joined = await aside(
            size, lambda: ["".join(part.text for part in parts) for parts in prompt.joined]
        )
        texts = chain((slot.text for slot in slots), joined)
        findings = await self.review.find(self.plan.pre, texts, size)

        def by_slot() -> dict[TextSlot, Findings]:
            found = {slot: findings[slot.text] for slot in slots}
            for parts, text in zip(prompt.joined, joined, strict=True):
                if findings[text].counts:
                    add_joined(found, parts, findings[text])
            return found

        return await aside(size, by_slot)

    def _mask(self, prompt: Prompt, found: dict[TextSlot, Findings]) -> bool:
        checks, review = self.plan.pre, self.review
        repeats = Counter(each.counts for each in found.values())
        blocking = [counts for counts, n in repeats.items() if review.count(checks, counts, n)]
        if blocking:
            first = next(slot for slot, each in found.items() if each.counts == blocking[0])
            review.tally.enforce("pre", first.place)
        vault = Placeholders(checks.restored) if checks.restored else None
        altered: set[int] = set()
        for slot, (edits, _) in found.items():
            if vault and slot.role in ("assistant", "tool"):
                edits = vault.with_known(slot.text, edits)
            if edits or vault:
                # Thinking is never restored, so its placeholders are our own from earlier turns.
                text = masked(slot.text, edits, vault, disarm=not slot.is_thinking)
                if text != slot.text:
                    slot.put(text)
                    altered.add(id(slot.holder))
        _drop_signed(prompt, altered)
        self.values = vault.values if vault else {}
        return bool(altered)


def _drop_signed(prompt: Prompt, altered: set[int]) -> None:
    """A signed block goes to the model as it was signed, or not at all."""
    dropped = altered & {id(block) for _, block in prompt.signed}
    for blocks in {
        id(each): each for each, block in prompt.signed if id(block) in dropped
    }.values():
        kept = [block for block in blocks if id(block) not in dropped]
        blocks[:] = kept or [{"type": "text", "text": "[THINKING]"}]
