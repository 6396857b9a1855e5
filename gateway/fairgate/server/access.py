"""Which networks may reach which class of route. It is checked before any key."""

from sanic import Request

from fairgate.config.schema import LOOPBACK, Config
from fairgate.guard.tickets import is_ticket
from fairgate.tenancy.authenticator import Authenticator
from fairgate.web.app import App
from fairgate.web.incoming import client_address, credential
from fairgate.web.networks import Networks
from fairgate.wire.errors import ApiError

_LOOPBACK = Networks(LOOPBACK)
_LOCAL_BY_DEFAULT = ("metrics", "status", "healthz")
_CLASSES = {
    **dict.fromkeys(("admin", "ui", "scim"), "admin"),
    **dict.fromkeys(("healthz", "livez", "readyz"), "healthz"),
    **dict.fromkeys(("metrics", "status"), "metrics"),
}


def route_class(first_part: str) -> str:
    """As the `routes` block names them."""
    return _CLASSES.get(first_part, "inference")


class Access:
    def __init__(self, app: App, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator
        self._allowed: dict[str, Networks] = {}
        self._metrics_token: str | None = None
        app.register_middleware(self._check, "request")

    def configure(self, config: Config, metrics_token: str | None) -> None:
        classes = {name: getattr(config.routes, name) for name in config.routes.__struct_fields__}
        self._allowed = {name: Networks(access.allow) for name, access in classes.items() if access}
        self._metrics_token = metrics_token
        self._app.ctx.proxies = Networks(config.trusted_proxies) if config.trusted_proxies else None

    def _check(self, request: Request) -> None:
        if request.route is None:
            return
        door = self._app.ctx.ticket_door
        if door and request.conn_info and request.conn_info.sockname == door:
            return self._refuse_unless_ticket(request)
        first = request.route.parts[0]
        kind = route_class(first)
        if networks := self._allowed.get(kind):
            allowed = client_address(request) in networks
        else:
            allowed = first not in _LOCAL_BY_DEFAULT or _is_local(request)
        if kind == "metrics" and self._metrics_token and (credential(request) or not allowed):
            address = client_address(request)
            self._authenticator.check_token(credential(request), self._metrics_token, address)
        elif not allowed:
            self._refuse_unless_ticket(request)

    @staticmethod
    def _refuse_unless_ticket(request: Request) -> None:
        # The sidecar may be on any network. Its ticket is verified before the body is read.
        if not is_ticket(credential(request), request.path):
            raise ApiError(403, "forbidden_network", "This route does not answer your network.")


def _is_local(request: Request) -> bool:
    # A proxy on this host that is not a trusted one would make the whole world look local.
    proxied = "x-forwarded-for" in request.headers or "forwarded" in request.headers
    return not proxied and client_address(request) in _LOOPBACK
