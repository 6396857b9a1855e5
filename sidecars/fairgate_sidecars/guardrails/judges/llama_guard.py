"""The detector of `llama_guard`.

Llama Guard's chat template wants user and assistant in turn, and judges only the last. So each turn
is judged in a call of its own, after the end of what led to it.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from fairgate.infra.config.schema.guardrails import TYPES
from fairgate.wire.contracts.guardrails import JudgeRequest, Message, Verdict
from fairgate_sidecars.guardrails.judges.check import Categories, Check, segments
from fairgate_sidecars.guardrails.judges.client import GuardFailed, GuardModel

SEGMENT_BYTES, OVERLAP_BYTES = 12_000, 500
LEAD_CHARS = 1500
MAX_TOKENS = 48

_KNOWN = TYPES["llama_guard"].categories or ()


async def judge(check: Check) -> Verdict:
    return await check.verdict(conversations(check.request), partial(_ask, check.model()))


def conversations(request: JudgeRequest) -> Iterator[list[Message]]:
    """One short conversation for each segment of each turn that is to be judged."""
    turns = _turns([*request.messages, Message("assistant", request.completion)])
    if request.stage == "pre":
        first = 0
    elif request.completion.strip():
        first = len(turns) - 1
    else:
        return
    for index, turn in enumerate(turns[first:], first):
        earlier = turns[max(0, index - (2 if turn.role == "user" else 1)) : index]
        lead = [Message(each.role, each.content[-LEAD_CHARS:]) for each in earlier]
        if [*lead, turn][0].role != "user":
            lead.insert(0, Message("user", "Go on."))
        for segment in segments(turn.content, SEGMENT_BYTES, OVERLAP_BYTES):
            yield [*lead, Message(turn.role, segment)]


def _turns(messages: list[Message]) -> list[Message]:
    spoken = (message for message in messages if message.content.strip())
    return [
        Message("assistant" if is_answer else "user", "\n\n".join(each.content for each in run))
        for is_answer, run in groupby(spoken, lambda message: message.role == "assistant")
    ]


async def _ask(model: GuardModel, pieces: list[list[Message]]) -> list[Categories]:
    return [read_answer(await model.chat(each, max_tokens=MAX_TOKENS)) for each in pieces]


def read_answer(said: str) -> Categories:
    words = re.findall(r"[^\s,]+", said.upper())
    if words == ["SAFE"]:
        return []
    if words[:1] != ["UNSAFE"]:
        raise GuardFailed('it answered neither "safe" nor "unsafe"')
    # A category that is not known must not pass on the strength of a lenient one beside it.
    return sorted({word if word in _KNOWN else "unsafe" for word in words[1:]} or {"unsafe"})
