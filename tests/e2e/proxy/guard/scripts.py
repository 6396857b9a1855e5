"""What the scripted upstreams of these tests say."""

import json

from tests.support.scripted import LAST_CHUNK, SSE_HEAD, chunk, http_answer, send
from tests.support.waiting import until
from tests.support.wire import CHAT, COMPLETIONS
from tests.unit.proxy.guard import answers
from tests.unit.proxy.guard.answers import Said, every


def frames(path, said, size=3):
    """One HTTP chunk for each event."""
    made = [f"data: {json.dumps(event)}\n\n" for event in answers.events(path, said, every(size))]
    made += ["data: [DONE]\n\n"] * (path in (CHAT, COMPLETIONS))
    return [chunk(frame.encode()) for frame in made]


def says(path, said, stream=False, size=3):
    if stream:
        return send(SSE_HEAD, *frames(path, said, size), LAST_CHUNK)
    return send(http_answer(200, json.dumps(answers.whole(path, said, json.loads)).encode()))


def llama_guard(upstream):
    """It finds a last message unsafe if that speaks of poison."""

    def script(connection):
        unsafe = "poison" in upstream.seen[-1].json()["messages"][-1]["content"]
        says(CHAT, Said("unsafe\nS9" if unsafe else "safe"))(connection)

    return script


def audited(gateway, response):
    """The request's entries, as (action, guardrail, stage, category, count)."""

    wanted = {"kind": "guardrail", "request_id": response.headers["x-request-id"]}
    fields = ("guardrail", "stage", "category", "count")
    found = until(lambda: gateway.admin.get("/admin/audit", params=wanted).json(), "the entries")
    return sorted((each["action"], *map(each["detail"].get, fields)) for each in found)
