"""Parts of requests in each client API, and what translation makes of them."""

import pytest

from fairgate.wire import translate
from fairgate.wire.errors import ApiError
from tests.support.providers import FAKES, talk

DATA = "aGVsbG8h"
CHOICES = {
    "chat": ["auto", "none", "required", {"type": "function", "function": {"name": "b"}}],
    "messages": [
        *({"type": kind} for kind in ("auto", "none", "any")),
        {"type": "tool", "name": "b"},
    ],
    "responses": ["auto", "none", "required", {"type": "function", "name": "b"}],
}


def sent(api, kind, fields=None, **rules):
    return talk.accepted(FAKES[kind](), api, talk.hello(api, **fields or {}), **rules)


def refusal(api, kind, fields):
    with pytest.raises(ApiError) as caught:
        translate.plan(api, talk.hello(api, **fields), talk.target(kind))
    assert caught.value.status == 400
    return caught.value


def turns(api, *messages):
    return {"input" if api == "responses" else "messages": list(messages)}


def says(role, content):
    return {"role": role, "content": content}


def media(api, mime):
    url, image = f"data:{mime};base64,{DATA}", mime.startswith("image")
    if api == "messages":
        source = {"type": "base64", "media_type": mime, "data": DATA}
        return {"type": "image" if image else "document", "source": source}
    if api == "chat":
        return (
            {"type": "image_url", "image_url": {"url": url}}
            if image
            else {"type": "file", "file": {"file_data": url}}
        )
    return (
        {"type": "input_image", "image_url": url}
        if image
        else {"type": "input_file", "file_data": url}
    )
