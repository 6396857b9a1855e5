"""Templates and answers. Whatever a template prints is escaped."""

from importlib.resources import files
from urllib.parse import urlencode

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from sanic import HTTPResponse

from fairgate.admin.console import figures
from fairgate.admin.console.forms import explain
from fairgate.tenancy.access import Scope


def link(path: str, /, **parameters: object) -> str:
    query = urlencode({name: v for name, v in parameters.items() if v not in ("", None)})
    return f"{path}?{query}" if query else path


def _pretty(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


_templates = Environment(
    loader=PackageLoader("fairgate.admin.console"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {
    name: getattr(figures, name) for name in ("MEASURES", "UNITS", "KINDS", "ROLES")
}
_templates.globals |= {"link": link, "explain": explain, "Scope": Scope}
_templates.filters |= {
    name: getattr(figures, name)
    for name in ("number", "short", "figure", "amount", "day", "minute", "percent", "key_title")
}
_templates.filters["pretty"] = _pretty


def compile_templates() -> None:
    for name in _templates.list_templates(["html"]):
        _templates.get_template(name)


def html(template: str, status: int, values: dict[str, object]) -> HTTPResponse:
    body = _templates.get_template(template).render(values).encode(errors="replace")
    return HTTPResponse(body, status, content_type="text/html; charset=utf-8")


def redirect(path: str) -> HTTPResponse:
    return HTTPResponse(b"", 303, {"location": path}, "text/plain")


def asset(name: str) -> bytes:
    return (files("fairgate.admin.console") / "static" / name).read_bytes()
