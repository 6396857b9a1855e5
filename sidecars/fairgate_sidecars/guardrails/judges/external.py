"""The detector of `http`: asks an outside service, which also chooses the action."""

import re
from typing import Literal

from msgspec import Struct

from fairgate.wire.contracts.guardrails import Verdict
from fairgate_sidecars.guardrails.judges.check import Check

MAX_CATEGORIES = 16
# Categories reach the audit log and the client, so they must not be a way to quote the text.
_CATEGORY = re.compile(r"[A-Za-z0-9][A-Za-z0-9 _./:-]{0,63}")


class _Answer(Struct):
    action: Literal["allow", "block", "log"]
    categories: list[str] | None = None


async def judge(check: Check) -> Verdict:
    guardrail, request = check.guardrail, check.request
    body = {
        "guardrail": guardrail.name,
        "stage": request.stage,
        "messages": request.messages,
        "completion": request.completion,
    }
    answer = await check.client.post(
        str(guardrail.url), check.token, body, _Answer, guardrail.ca_file
    )
    if answer.action == "allow":
        return Verdict([])
    names = [name if _CATEGORY.fullmatch(name) else "other" for name in answer.categories or ()]
    categories = list(dict.fromkeys(names or ["other"]))
    # The operator's actions may soften a block. Those that stay blocks must survive the cut.
    categories.sort(key=lambda name: guardrail.action_for(name) != "block")
    softened = answer.action == "block" and (guardrail.action or guardrail.actions)
    return Verdict(categories[:MAX_CATEGORIES], None if softened else answer.action)
