"""The routes that take a virtual key."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import unquote

from sanic import HTTPResponse, Request

from fairgate.inference.catalog import Catalog
from fairgate.inference.pipeline import Pipeline
from fairgate.tenancy.authenticator import Authenticator
from fairgate.web.app import App
from fairgate.web.incoming import client_address, credential
from fairgate.web.responses import json_response
from fairgate.wire.endpoints import ENDPOINTS, Endpoint


def add_inference_routes(
    app: App, pipeline: Pipeline, catalog: Catalog, authenticator: Authenticator
) -> None:
    def handler(endpoint: Endpoint) -> Callable[[Request], Coroutine[Any, Any, None]]:
        return lambda request: pipeline.serve(request, endpoint)

    for endpoint in ENDPOINTS:
        app.add_route(handler(endpoint), endpoint.path, ["POST"], name=endpoint.name, stream=True)

    @app.get("/v1/models")
    async def list_models(request: Request) -> HTTPResponse:
        await authenticator.authenticate(credential(request), client_address(request))
        return json_response(catalog.listing())

    @app.get("/v1/models/<name:path>")
    async def get_model(request: Request, name: str) -> HTTPResponse:
        await authenticator.authenticate(credential(request), client_address(request))
        return json_response(catalog.describe(unquote(name)))
