"""The routes that take a virtual key."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import unquote

from sanic import HTTPResponse, Request

from fairgate.inference.catalog import Catalog
from fairgate.inference.pipeline import Pipeline
from fairgate.inference.usage import OwnUsage
from fairgate.tenancy.authenticator import Authenticator, Caller
from fairgate.web.app import App
from fairgate.web.incoming import client_address, credential
from fairgate.web.responses import json_response
from fairgate.wire.endpoints import CLASSIFY, ENDPOINTS, Endpoint


def add_inference_routes(
    app: App,
    pipeline: Pipeline,
    catalog: Callable[[], Catalog],
    usage: OwnUsage,
    authenticator: Authenticator,
) -> None:
    def handler(endpoint: Endpoint) -> Callable[[Request], Coroutine[Any, Any, None]]:
        return lambda request: pipeline.serve(request, endpoint)

    for endpoint in (*ENDPOINTS, CLASSIFY):
        app.add_route(handler(endpoint), endpoint.path, ["POST"], name=endpoint.name, stream=True)

    async def caller(request: Request) -> Caller:
        return await authenticator.authenticate(credential(request), client_address(request))

    @app.get("/v1/models")
    async def list_models(request: Request) -> HTTPResponse:
        return json_response(catalog().listing(await caller(request)))

    @app.get("/v1/models/<name:path>")
    async def get_model(request: Request, name: str) -> HTTPResponse:
        return json_response(catalog().describe(unquote(name), await caller(request)))

    @app.get("/v1/usage")
    async def own_usage(request: Request) -> HTTPResponse:
        return json_response(await usage.of(await caller(request)))
