"""The OpenAPI 3.1 document, made from the routes' declarations."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from fairgate.admin.calls import AdminCall
from fairgate.admin.declarations import Route
from fairgate.admin.router import AdminRouter
from fairgate.tenancy.access import Permission

Json = dict[str, Any]


class ErrorDetail(Struct):
    """`code` is a stable word for programs. `param` names the field that is at fault."""

    type: str
    message: str
    param: str | None
    code: str


class Error(Struct):
    type: Literal["error"]
    error: ErrorDetail
    request_id: str


def add_openapi_route(desk: AdminRouter) -> None:
    # Made at the first request, when every route has been declared.
    described = cache(lambda: describe(list(desk.routes.values())))

    @desk.route("GET /admin/openapi.json", Permission.READ_SELF, scoped=True)
    async def openapi(call: AdminCall) -> Json:
        """This document."""
        return described()


def describe(routes: Sequence[Route]) -> Json:
    shapes = list(dict.fromkeys([Error, *(shape for route in routes for shape in _shapes(route))]))
    found, components = msgspec.json.schema_components(
        shapes, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(shapes, found, strict=True))
    paths: Json = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    bearer = {"type": "http", "scheme": "bearer", "description": "The master key or an admin token"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Fairgate admin API", "version": version("fairgate")},
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {"schemas": _with_numbers(components), "securitySchemes": {"bearer": bearer}},
    }


def _shapes(route: Route) -> Iterator[Any]:
    yield from filter(None, (route.body, route.answer.json))
    yield from (field.type for field in structs.fields(route.query))


def _operation(route: Route, schemas: dict[Any, Json]) -> Json:
    answers = {kind: {"schema": {"type": "string"}} for kind in route.answer.others}
    if route.answer.json:
        answers = _json(schemas[route.answer.json]) | answers
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": route.description.partition("\n")[0],
        "description": route.description,
        "tags": [route.handler.__module__.rpartition(".")[2]],
        "x-permission": route.needs.name.lower(),
        "parameters": list(_parameters(route, schemas)),
        "responses": {
            str(route.status): {"description": "Success", "content": answers},
            "default": {"description": "A refusal or a failure", "content": _json(schemas[Error])},
        },
    }
    if route.body:
        required = any(field.required for field in structs.fields(route.body))
        operation["requestBody"] = {"required": required, "content": _json(schemas[route.body])}
    return operation


def _parameters(route: Route, schemas: dict[Any, Json]) -> Iterator[Json]:
    for name in route.parts:
        yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
    for field in structs.fields(route.query):
        name, schema = field.encode_name, schemas[field.type]
        yield {"name": name, "in": "query", "required": field.required, "schema": schema}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _with_numbers(schema: Any) -> Any:
    """msgspec describes a `Decimal` as a string, and this API writes it as a number."""
    if isinstance(schema, list):
        return [_with_numbers(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("format") == "decimal":
        return schema | {"type": "number"}
    return {name: _with_numbers(value) for name, value in schema.items()}
