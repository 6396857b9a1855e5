"""One request to the admin API. It gives an answer or raises a `Failure`, within the time-out."""

import asyncio
import os
import ssl
from collections.abc import Mapping

import httpx
import msgspec

from fairgate.cli.admin.target import Target
from fairgate.cli.failures import Exit, Failure, refusal
from fairgate.infra.transport.adapter import read_bounded

CONNECT_SECONDS = 10
MAX_ANSWER_BYTES = 256 * 1024 * 1024

Fields = Mapping[str, object]


class _Error(msgspec.Struct):
    message: str
    param: str | None = None


class _Refused(msgspec.Struct):
    error: _Error


class Connection:
    def __init__(self, target: Target, timeout: float) -> None:
        self.target = target
        self._timeout = timeout

    def fetch(self, method: str, path: str, body: Fields | None, query: Fields) -> bytes:
        """Never tried twice: a second rotation would end the secret of the first."""
        url = self.target.url
        doubt = "" if method == "GET" else " The change may still have been made."
        try:
            status, content = asyncio.run(self._exchange(self._request(method, path, body, query)))
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Failure(f"Cannot reach {url}: {_why(error)}", Exit.UNAVAILABLE) from None
        except TimeoutError:
            message = f"No answer from {url} within {self._timeout:g} s.{doubt}"
            raise Failure(message, Exit.UNAVAILABLE) from None
        except httpx.HTTPError:
            message = f"The connection to {url} broke before a full HTTP answer came.{doubt}"
            raise Failure(message, Exit.UNAVAILABLE) from None
        if not 200 <= status < 300:
            raise self._refusal(status, content, doubt)
        return content

    def _request(self, method: str, path: str, body: Fields | None, query: Fields) -> httpx.Request:
        params = {name: str(value) for name, value in _given(query).items()}
        for name, value in params.items():
            if not value:  # the API would take it for absent, and act on everything
                raise Failure(f"'{name}' must not be empty.", Exit.USAGE)
        try:
            return httpx.Request(
                method,
                f"{self.target.url}/admin{path}",
                params=params,
                headers={b"authorization": f"Bearer {self.target.token}".encode()},
                json=None if body is None else _given(body),
                extensions={"timeout": {"connect": CONNECT_SECONDS}},
            )
        except (UnicodeEncodeError, httpx.InvalidURL):
            raise Failure("An argument is too long, or is not UTF-8.", Exit.USAGE) from None

    async def _exchange(self, request: httpx.Request) -> tuple[int, bytes]:
        # A bare transport follows no redirect and knows of no proxy or .netrc.
        async with (
            asyncio.timeout(self._timeout),
            httpx.AsyncHTTPTransport(verify=self.target.tls, trust_env=False) as transport,
        ):
            response = await transport.handle_async_request(request)
            too_large = Failure(f"The answer is larger than {MAX_ANSWER_BYTES >> 20} MiB.")
            return response.status_code, await read_bounded(response, MAX_ANSWER_BYTES, too_large)

    def _refusal(self, status: int, content: bytes, doubt: str) -> Failure:
        url = self.target.url
        if 300 <= status < 400:
            return Failure(f"{url} redirects (HTTP {status}). Give the gateway's own URL.")
        if status == 401:
            source = self.target.token_source
            advice = "It takes the master key or an admin token (fga-…) that is not revoked."
            return refusal(status, f"{url} does not accept the token from {source}. {advice}")
        try:
            error = msgspec.json.decode(content, type=_Refused).error
        except (msgspec.DecodeError, UnicodeDecodeError):
            if status < 500:  # a web server's 404 must not pass for "there is no such key"
                return Failure(f"{self.target.not_understood().message} (HTTP {status})")
            error = _Error(f"{url} is not available.")
        return refusal(status, error.message[:1000] + (doubt if status >= 500 else ""), error.param)


def _given(fields: Fields) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _why(error: BaseException) -> str:
    if isinstance(error, httpx.ConnectTimeout):
        return f"no connection within {CONNECT_SECONDS} s."
    while not isinstance(error, ssl.SSLError) and (cause := error.__cause__ or error.__context__):
        error = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}). See --ca-file."
    if isinstance(error, ssl.SSLError):
        return "TLS failed. Does it speak plain http?"
    if isinstance(error, OSError) and error.errno:
        # Failed look-ups have negative numbers, which only their own text explains.
        text = os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
        return f"{text.lower()}. Is the gateway running there? --url names another."
    return "the connection failed."
