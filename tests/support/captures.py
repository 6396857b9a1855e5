"""Exchanges recorded from a real vLLM, as kept in tests/support/recordings."""

import json
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("recordings")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass(frozen=True)
class Response:
    status: int
    headers: dict[str, str]
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass(frozen=True)
class Capture:
    name: str
    request: Request
    response: Response


def names():
    return sorted(path.name.removesuffix(".request.json") for path in FOLDER.glob("*.request.json"))


def load(name):
    """Header names come back in lower case, and bodies as bytes."""
    return Capture(name, _read_request(name), _read_response(name))


def _read_request(name):
    saved = json.loads((FOLDER / f"{name}.request.json").read_bytes())
    headers = {key.lower(): value for key, value in saved["headers"].items()}
    body = b"" if saved["body"] is None else json.dumps(saved["body"]).encode()
    return Request(saved["method"], saved["path"], headers, body)


def _read_response(name):
    head, _, body = (FOLDER / f"{name}.response.txt").read_bytes().partition(b"\n\n")
    status_line, *lines = head.decode().splitlines()
    headers = {key.lower(): value for key, value in (line.split(": ", 1) for line in lines)}
    return Response(int(status_line.split()[1]), headers, body)
