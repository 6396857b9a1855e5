"""A model's way to one server."""

from urllib.parse import urlsplit

import httpx

from fairgate.config import schema
from fairgate.transport.adapter import Transport, fetch
from fairgate.transport.origin import Origin
from fairgate.upstreams.listings import Listed

MAX_PROBE_BYTES = 4 * schema.MIB


class Server:
    """What is known of one base URL. Models that share an engine share its load and health."""

    def __init__(self, settings: schema.Upstream, connect_timeout: float) -> None:
        self.url = settings.base_url
        address = settings.address if isinstance(settings, Listed) else None
        self.origin = Origin(
            self.url, connect_timeout=connect_timeout, ca_file=settings.ca_file, address=address
        )
        self.engine = settings.engine
        # A start waits for no check. But a job that has just announced itself may still be loading.
        self.healthy = address is None
        self.quiet_until = 0.0  # its failures are not logged again before then
        self.in_flight = 0


class Upstream:
    def __init__(
        self, settings: schema.Upstream, server: Server, key: str | None, model: str = ""
    ) -> None:
        self.name = settings.name
        self.server = server
        self.model = model  # its own name for it
        self.is_vllm = settings.kind == "vllm"
        self._headers = {"accept-encoding": "identity", "user-agent": "fairgate"}
        if key is not None:
            self._headers["authorization"] = f"Bearer {key}"
        lines = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())
        self._prefix = urlsplit(server.url).path
        self._fixed = (
            f"host: {server.origin.authority.decode()}\r\n{lines}content-type: application/json\r\n"
        )

    def head(self, path: str, size: int, request_id: str, priority: int | None) -> bytes:
        """Built from scratch: no header of the client's ever reaches an upstream."""
        ranked = "" if priority is None else f"x-vllm-priority: {priority}\r\n"
        return (
            f"POST {self._prefix}{path} HTTP/1.1\r\n{self._fixed}{ranked}"
            f"x-request-id: {request_id}\r\ncontent-length: {size}\r\n\r\n"
        ).encode()

    async def get(self, path: str) -> tuple[int, bytes]:
        request = httpx.Request("GET", self.server.url + path, headers=self._headers)
        return await fetch(Transport(self.server.origin), request, MAX_PROBE_BYTES)
