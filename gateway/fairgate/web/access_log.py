"""One line for each request. It names the route, since a path or a query can hold users' text."""

import logging
from time import perf_counter
from typing import Any

from sanic import Request
from sanic.http import Stage

from fairgate.web.incoming import client_address

CLIENT_LEFT = 499

# Asked every few seconds by a machine, and of interest only when they fail.
_POLLED = ("healthz", "livez", "readyz", "metrics", "v1/status")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

access_log = logging.getLogger("fairgate.access")


def wanted() -> bool:
    return access_log.isEnabledFor(logging.INFO)


def log_access(request: Request, http: Any) -> None:
    left = http.response is None or (http.protocol.conn_info.lost and http.stage is not Stage.IDLE)
    status = CLIENT_LEFT if left else http.response.status
    route = request.route.path if request.route else None
    if status == 200 and route in _POLLED:
        return
    fields = {
        "method": request.method if request.method in _METHODS else "other",
        "route": "none" if route is None else f"/{route}",
        "status": status,
        "duration_ms": round((perf_counter() - http.perft0) * 1000, 1),
        "client": client_address(request),
    }
    access_log.info("request", extra={"fields": fields})
