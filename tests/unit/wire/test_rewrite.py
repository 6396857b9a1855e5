import json

from hypothesis import given, settings
from hypothesis import strategies as st

from fairgate.wire.endpoints import ENDPOINTS
from fairgate.wire.errors import ApiError
from fairgate.wire.json import decode_request
from fairgate.wire.media import MediaRules
from fairgate.wire.rewrite import rewrite

NAMES = st.sampled_from(
    [
        "messages",
        "input",
        "prompt",
        "system",
        "tools",
        "content",
        "output",
        "source",
        "type",
        "text",
        "url",
        "image_url",
        "uuid",
        "n",
        "stream",
        "stream_options",
        "priority",
        "cache_salt",
        "chat_template_kwargs",
        "chat_template",
        "role",
    ]
)
LEAVES = st.sampled_from([None, True, 0, 2, 1.5, "", "text", "system", "function", "data:,"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3)
)
PROMPT = [{"role": "user", "content": "Hi"}]


@settings(derandomize=True, max_examples=600, deadline=None)
@given(st.sampled_from(ENDPOINTS), st.dictionaries(NAMES, VALUES, max_size=4))
def test_any_body_is_refused_cleanly_or_reduced_to_allowed_fields(endpoint, noise):
    prompt = {endpoint.prompt_fields[0]: "Hi" if endpoint.batched else PROMPT}
    fields = decode_request(json.dumps({"model": "m", **prompt, **noise}).encode())
    try:
        call = rewrite(endpoint, fields, (), MediaRules((), lambda uuid: "scoped"))
    except ApiError:
        return
    sent = json.loads(b"".join(call.body({"model": "served", **call.extras})))
    assert sent.keys() <= {"model", "stream"} | endpoint.public | endpoint.extras
    assert "chat_template" not in sent.get("chat_template_kwargs", {})
    assert call.sequences >= 1
