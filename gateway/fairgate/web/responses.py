"""Answers of the routes that return theirs to Sanic."""

import msgspec
from sanic import HTTPResponse

from fairgate.web.incoming import new_request_id

_encode = msgspec.json.Encoder(decimal_format="number").encode
_NOT_A_PAGE = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
}


def request_id_headers(request_id: str) -> dict[str, str]:
    # The OpenAI SDKs read the first, the Anthropic SDKs the second.
    return {"x-request-id": request_id, "request-id": request_id}


def document(
    body: bytes, content_type: str, status: int = 200, request_id: str | None = None
) -> HTTPResponse:
    headers = request_id_headers(request_id or new_request_id()) | _NOT_A_PAGE
    return HTTPResponse(body, status, headers, content_type)


def json_response(value: object, status: int = 200) -> HTTPResponse:
    return document(_encode(value), "application/json", status)
