"""`llama_guard`. Its chat template wants user and assistant in turn, and judges only the last.

So each turn is judged in a call of its own, after the end of what led to it.
"""

import re
from collections.abc import Iterator
from itertools import groupby

from fairgate.infra.config.schema.guardrails import CATEGORIES
from fairgate.wire.contracts.guardrails import Judge, Message
from fairgate_sidecars.guardrails.judges.calls import GuardFailed, GuardModel
from fairgate_sidecars.guardrails.judges.pieces import Categories, segments

SEGMENT_BYTES, OVERLAP_BYTES = 12_000, 500
LEAD_CHARS = 1500
MAX_TOKENS = 48


def conversations(call: Judge) -> Iterator[list[Message]]:
    turns = _turns([*call.messages, Message("assistant", call.completion)])
    if call.stage == "pre":
        first = 0
    elif call.completion.strip():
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


async def ask(model: GuardModel, pieces: list[list[Message]]) -> list[Categories]:
    return [read_answer(await model.chat(each, max_tokens=MAX_TOKENS)) for each in pieces]


def read_answer(said: str) -> Categories:
    words = re.findall(r"[^\s,]+", said.upper())
    if words == ["SAFE"]:
        return []
    if words[:1] != ["UNSAFE"]:
        raise GuardFailed('it answered neither "safe" nor "unsafe"')
    # A category that is not known must not pass on the strength of a lenient one beside it.
    return sorted(
        {w if w in CATEGORIES["llama_guard"] else "unsafe" for w in words[1:]} or {"unsafe"}
    )
