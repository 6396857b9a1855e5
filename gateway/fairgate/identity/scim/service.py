"""`/scim/v2`. scim2-server speaks the protocol, on a thread of its own: validating a large group
takes seconds, and no stream may stall for that."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from urllib.parse import parse_qsl, unquote

import msgspec
from sanic import HTTPResponse, Request
from scim2_server.requests import ScimRequest
from scim2_server.responses import SCIM_MEDIA_TYPE, ScimResponse

from fairgate.config.schema import MIB
from fairgate.config.schema.identity import Scim
from fairgate.identity.scim.protocol import PROVIDER, Handler, Service
from fairgate.identity.scim.storage import Storage
from fairgate.identity.scim.writer import Writer
from fairgate.store import Database
from fairgate.tenancy.authenticator import Authenticator
from fairgate.web.incoming import (
    client_address,
    credential,
    leave_body_unsent,
    new_request_id,
    read_body,
)
from fairgate.web.responses import document
from fairgate.wire.errors import ApiError

MAX_BODY_BYTES = 8 * MIB
MAX_WAITING = 32
MAX_SECONDS = 60.0


class ScimDoor:
    def __init__(self, db: Database, authenticator: Authenticator) -> None:
        self._db = db
        self._authenticator = authenticator
        self._service = Service(PROVIDER)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="fairgate-scim")
        self._running: dict[asyncio.Task[ScimResponse], Storage] = {}
        self._reading = 0

    async def serve(self, request: Request, path: str, settings: Scim, token: str) -> HTTPResponse:
        writer = Writer(self._db, settings, new_request_id(), client_address(request))
        try:
            self._authenticator.check_token(credential(request), token, writer.address)
            answer = await self._in_turn(request, path, writer)
        except ApiError as error:
            leave_body_unsent(request)
            answer = self._service.error_response(error)
            answer.headers |= error.headers
        body = b"" if answer.body is None else msgspec.json.encode(answer.body)
        response = document(body, SCIM_MEDIA_TYPE, answer.status.value, writer.request_id)
        response.headers.update(answer.headers)
        return response

    async def close(self) -> None:
        for storage in self._running.values():
            storage.ends = 0
        await asyncio.gather(*self._running, return_exceptions=True)
        self._thread.shutdown(wait=False)

    async def _in_turn(self, request: Request, path: str, writer: Writer) -> ScimResponse:
        if self._reading + len(self._running) >= MAX_WAITING:
            message = "Too many SCIM requests are waiting."
            raise ApiError(429, "", message, headers={"Retry-After": "1"})
        self._reading += 1
        try:
            body = await read_body(request, MAX_BODY_BYTES)
        finally:
            self._reading -= 1
        asked = ScimRequest(
            request.method,
            writer.settings.base_url,
            f"/{unquote(path)}",
            dict(parse_qsl(request.query_string, keep_blank_values=True)),
            list(request.headers.items()),
            body.removeprefix(b"\xef\xbb\xbf"),
        )
        storage = Storage(PROVIDER, writer, asyncio.get_running_loop(), monotonic() + MAX_SECONDS)
        # A task of its own: if the provider hangs up, a deactivation must still reach the caches.
        task = asyncio.create_task(self._handle(asked, storage, writer))
        self._running[task] = storage
        task.add_done_callback(self._running.pop)
        return await asyncio.shield(task)

    async def _handle(self, asked: ScimRequest, storage: Storage, writer: Writer) -> ScimResponse:
        answer = Handler(self._service, storage).answer
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, answer, asked)
        finally:
            if writer.affected:
                self._authenticator.changed(lambda caller: caller.user_id in writer.affected)
