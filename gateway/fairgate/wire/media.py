"""Media in a request: an engine downloads the URLs, and caches under the uuids.

vLLM classifies a content part by its keys, whatever its `type` says, so this goes by keys too.
"""

import re
from collections.abc import Callable, Sequence

from fairgate.wire.errors import ApiError, invalid
from fairgate.wire.json import Object, is_plain_text

_URL_KEYS = ("image_url", "audio_url", "video_url", "file_url")
_NESTING_KEYS = ("content", "output", "source", "file")
_MEDIA_KEYS = frozenset((*_URL_KEYS, "uuid", "source", "input_audio", "file_data"))
_NOTABLE_KEYS = _MEDIA_KEYS.union(_NESTING_KEYS) - {"content"}
# Stricter than any URL parser: no user part, backslash or escape can move the host.
_HTTP_URL = re.compile(
    r"https?://(?P<host>[a-z0-9.-]+|\[[0-9a-f:]+\])(?P<port>:[0-9]{1,5})?(?:[/?#][!-\[\]-~]*)?",
    re.IGNORECASE | re.ASCII,
)


class MediaRules:
    """Applies one caller's rules to one request, in place."""

    def __init__(self, hosts: Sequence[str], scope_uuid: Callable[[str], str]) -> None:
        self._hosts = hosts
        self._scope_uuid = scope_uuid
        self.inline_bytes = 0  # encoded media, which says nothing about tokens
        self.fetched = False  # whether the upstream has to download any
        self._named = False  # by a uuid, which may stand for media in the engine's cache

    @property
    def found(self) -> bool:
        """Whether the request has any media."""
        return self.inline_bytes > 0 or self.fetched or self._named

    def apply(self, node: object, field: str) -> None:
        """Visits messages and their parts, but not tool arguments, which are the user's data."""
        if type(node) is list and not is_plain_text(node, _NOTABLE_KEYS):
            for item in node:
                if type(item) is dict or type(item) is list:
                    self.apply(item, field)
        elif type(node) is dict:
            if not _MEDIA_KEYS.isdisjoint(node):
                self._apply_to_part(node, field)
            for key in _NESTING_KEYS:
                if key in node and type(node[key]) is not str:
                    self.apply(node[key], field)

    def _apply_to_part(self, part: Object, field: str) -> None:
        if (uuid := part.get("uuid")) is not None:
            if not isinstance(uuid, str):
                raise invalid(field, f"A uuid in '{field}' must be a string.")
            part["uuid"], self._named = self._scope_uuid(uuid), True
        for key in _URL_KEYS:
            value = part.get(key)
            self._check(value.get("url") if isinstance(value, dict) else value, field)
        if isinstance(data := part.get("file_data"), str):
            # Bare base64 has no colon. Some servers take a URL here too.
            self._check(data if ":" in data[:32] else f"data:{data}", field)
        for key in ("source", "input_audio"):
            if isinstance(holder := part.get(key), dict):
                self._check(holder.get("url"), field)
                # A document of type "text" has its words in `data`, and they are tokens.
                if isinstance(data := holder.get("data"), str) and holder.get("type") != "text":
                    self.inline_bytes += len(data)

    def _check(self, url: object, field: str) -> None:
        if url is None or url == "":
            return  # a part may name its media by uuid alone
        if not isinstance(url, str):
            raise invalid(field, f"A media URL in '{field}' must be a string.")
        if url[:5].lower() == "data:":
            self.inline_bytes += len(url)
        elif self._allows(url):
            self.fetched = True
        else:
            message = (
                f"A media URL in '{field}' is not allowed. Send the media as a data: URL, or ask "
                "the operator to add its host to the model's media_hosts."
            )
            raise ApiError(400, "media_url_not_allowed", message, param=field)

    def _allows(self, url: str) -> bool:
        if (match := _HTTP_URL.fullmatch(url)) is None:
            return False
        # A listed host without a port stands for the scheme's own port only.
        host = match["host"].lower()
        usual_port = ":443" if url[4] in "sS" else ":80"
        port = match["port"] or usual_port
        names = (host + port, host) if port == usual_port else (host + port,)
        return any(
            name.endswith(listed[1:]) if listed.startswith("*.") else name == listed
            for listed in map(str.lower, self._hosts)
            for name in names
        )
