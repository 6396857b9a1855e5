"""`http`: a service outside, which chooses the action itself."""

import re
from typing import Literal

from msgspec import Struct

from fairgate.config.schema.guardrails import Guardrail
from fairgate.contracts.guardrails import Judge, Verdict
from fairgate_sidecars.guardrails.judges.calls import Calls

MAX_CATEGORIES = 16
# Categories reach the audit log and the client, so they must not be a way to quote the text.
_CATEGORY = re.compile(r"[A-Za-z0-9][A-Za-z0-9 _./:-]{0,63}")


class _Answer(Struct):
    action: Literal["allow", "block", "log"]
    categories: list[str] | None = None


async def ask(calls: Calls, guardrail: Guardrail, token: str | None, call: Judge) -> Verdict:
    body = {
        "guardrail": guardrail.name,
        "stage": call.stage,
        "messages": call.messages,
        "completion": call.completion,
    }
    answer = await calls.post(str(guardrail.url), token, body, _Answer, guardrail.ca_file)
    if answer.action == "allow":
        return Verdict([])
    names = [name if _CATEGORY.fullmatch(name) else "other" for name in answer.categories or ()]
    categories = list(dict.fromkeys(names or ["other"]))
    # The operator's actions may soften a block. Those that stay blocks must survive the cut.
    categories.sort(key=lambda name: guardrail.action_for(name) != "block")
    softened = answer.action == "block" and (guardrail.action or guardrail.actions)
    return Verdict(categories[:MAX_CATEGORIES], None if softened else answer.action)
