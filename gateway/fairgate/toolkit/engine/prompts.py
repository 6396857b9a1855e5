"""From a request's content to tokens. One chat template serves every route, as in vLLM."""

import re
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any

import msgspec

from fairgate.toolkit.engine.sequence import chain_hashes

# A word is one token, with the space before it. Anything too long to be a word is cut in fours,
# and Chinese in twos.
_TOKEN = re.compile(r"\s?[\u3000-\u9fff]{1,2}|\s?\S{1,12}(?!\S)|\s?\S{1,4}|\s{1,4}")
_TEXT_KEYS = ("text", "thinking", "content", "output")
_MEDIA_KEYS = ("image_url", "audio_url", "video_url", "input_audio", "source", "file_data")


def tokenize(text: str) -> list[str]:
    return _TOKEN.findall(text)


def block_hashes(tokens: list[str], salt: str | None, block_size: int) -> list[bytes]:
    ends = range(block_size, len(tokens) + 1, block_size)
    return chain_hashes(salt, ("\0".join(tokens[end - block_size : end]).encode() for end in ends))


def render_chat(turns: Iterable[tuple[str, object]], tools: object = None) -> list[str]:
    """The tokens of a conversation given as (role, content) pairs."""
    turns = [("tools", _as_json(tools)), *turns] if tools else turns
    lines = [f"<{role}> {' '.join(_texts(content))}" for role, content in turns]
    return tokenize("\n".join([*lines, "<assistant>"]))


def content_tokens(content: object) -> list[str]:
    return tokenize(" ".join(_texts(content)))


def plain_prompts(given: str | list[Any]) -> list[list[str]]:
    """The tokens of a text, of a list of token ids, or of each entry in a list of either."""
    entries = [given] if isinstance(given, str) or _is_token_ids(given) else given
    if not all(isinstance(each, str) or _is_token_ids(each) for each in entries):
        raise ValueError("Expected text, token ids, or a list of either.")
    return [
        tokenize(each) if isinstance(each, str) else [f"#{token}" for token in each]
        for each in entries
    ]


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(each) is int for each in value)


def _texts(content: object) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, list):
        for part in content:
            yield from _texts(part)
    elif isinstance(content, dict):
        yield from _part_texts(content)


def _part_texts(part: dict[str, Any]) -> Iterator[str]:
    if media := [part[key] for key in _MEDIA_KEYS if key in part]:
        # One token, and never fetched.
        yield f"<{blake2b(msgspec.json.encode(media), digest_size=5).hexdigest()}>"
    elif texts := [part[key] for key in _TEXT_KEYS if key in part]:
        yield from _texts(texts)
    else:
        yield _as_json(part)  # a tool call, for instance


def _as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
