"""POST /tokenize and /detokenize. A token gets its id when it is first seen."""

from typing import Annotated

import msgspec
from sanic import HTTPResponse

from fairgate.toolkit.engine import prompts
from fairgate.toolkit.engine.api.exchange import (
    Body,
    Exchange,
    InvalidBody,
    Json,
    Refusal,
    json_response,
)

_MAX_VOCABULARY = 200_000
_TOKENS = ["<unk>"]
_IDS: dict[str, int] = {}


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    return_token_strs: bool | None = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Annotated[int, msgspec.Meta(ge=0)]]


async def tokenize(exchange: Exchange) -> HTTPResponse:
    body = exchange.parse(TokenizeBody)
    if body.prompt is not None:
        tokens = prompts.tokenize(body.prompt)
    elif body.messages is not None:
        turns = [(str(each.get("role")), each.get("content")) for each in body.messages]
        tokens = prompts.render_chat(turns, body.tools)
    else:
        raise InvalidBody("Object missing required field `prompt`")
    return json_response(
        {
            "count": len(tokens),
            "max_model_len": exchange.settings.context_length,
            "tokens": [_id(token) for token in tokens],
            "token_strs": tokens if body.return_token_strs else None,
        }
    )


async def detokenize(exchange: Exchange) -> HTTPResponse:
    numbers = exchange.parse(DetokenizeBody).tokens
    if any(number >= _MAX_VOCABULARY for number in numbers):
        raise Refusal("A token id is out of the vocabulary.", "tokens")
    text = "".join(_TOKENS[number if number < len(_TOKENS) else 0] for number in numbers)
    return json_response({"prompt": text})


def _id(token: str) -> int:
    if token not in _IDS and len(_TOKENS) < _MAX_VOCABULARY:
        _IDS[token] = len(_TOKENS)
        _TOKENS.append(token)
    return _IDS.get(token, 0)
