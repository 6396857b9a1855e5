"""Tells an MCP client where to get a token for `/mcp` (RFC 9728)."""

from urllib.parse import quote

from sanic import Request

from fairgate.config.schema.identity import Jwt
from fairgate.identity.browsers import origin_of, own_origin

PATH = "/.well-known/oauth-protected-resource"


def metadata(request: Request, jwt: Jwt) -> dict[str, object]:
    document: dict[str, object] = {
        "resource": jwt.resource_url or f"{_origin(request)}/mcp",
        "authorization_servers": [jwt.issuer],
        "bearer_methods_supported": ["header"],
        "resource_name": "Fairgate",
    }
    return document | ({"scopes_supported": jwt.scopes} if jwt.scopes else {})


def challenge(request: Request, jwt: Jwt) -> str:
    """The `WWW-Authenticate` of a 401."""
    origin = origin_of(jwt.resource_url) if jwt.resource_url else _origin(request)
    scope = f', scope="{" ".join(jwt.scopes)}"' if jwt.scopes else ""
    return f'Bearer resource_metadata="{origin}{PATH}/mcp"{scope}'


def _origin(request: Request) -> str:
    return quote(own_origin(request), safe=":/[]", errors="replace")
