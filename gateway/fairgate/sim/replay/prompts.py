"""A trace has no text, so text is made up that is alike exactly where the block ids are."""

from zlib import crc32

from fairgate.fairshare.prefixes import prefix_hashes
from fairgate.sim.replay.workload import BLOCK_TOKENS, Request
from fairgate.wire.usage import BYTES_PER_TOKEN

_NAME_BYTES = 8


def block_names(salt: str, request: Request) -> list[int]:
    """What an engine's cache calls each block: by the salt and everything up to its end."""
    name, names = crc32(salt.encode()), []
    for block in request.blocks:
        name = hash((name, block))  # of integers, so the same in every process
        names.append(name)
    return names


def routing_prefix(salt: str, request: Request, serial: int) -> tuple[int, ...]:
    """What the server would compute for routing. `serial` makes the unnamed rest unique."""
    size = request.prompt * BYTES_PER_TOKEN
    names = block_names(salt, request)
    text = b"".join(_filler(name, BLOCK_TOKENS * BYTES_PER_TOKEN) for name in names)
    text += _filler(serial, size - len(text))
    return prefix_hashes(salt, text[:size])


def _filler(name: int, size: int) -> bytes:
    return name.to_bytes(_NAME_BYTES, signed=True) * -(-size // _NAME_BYTES)
