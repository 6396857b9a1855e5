"""A signed statement of how the chain ends. No I/O. docs/audit.md gives the format."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from fairgate.config.signing_keys import SigningKey, is_signed

FORMAT = "fairgate-audit-checkpoint/v1"
MAX_BYTES = 4096

_Count = Annotated[int, Meta(ge=0, le=2**62)]


class Checkpoint(Struct, frozen=True, forbid_unknown_fields=True, tag_field="format", tag=FORMAT):
    """The fields are signed in this order, which is also that of the table's columns."""

    seq: Annotated[int, Meta(ge=1, le=2**62)]
    hash: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    previous: _Count  # the seq of the checkpoint before, so that none can be left out
    time_ms: Annotated[int, Meta(ge=0, le=10**14)]
    key: Annotated[str, Meta(pattern=r"^[A-Za-z0-9+/]{43}=\Z")]
    # Set when `key` retires and hands over.
    next_key: Annotated[str, Meta(pattern=r"^([A-Za-z0-9+/]{43}=)?\Z")]
    signature: str

    @property
    def message(self) -> bytes:
        return "".join(f"{line}\n" for line in (FORMAT, *structs.astuple(self)[:-1])).encode()

    @property
    def is_genuine(self) -> bool:
        """Says nothing about whether `key` is to be trusted."""
        return is_signed(self.key, self.message, self.signature)

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


def sign(
    key: SigningKey, seq: int, head: str, previous: int, time_ms: int, next_key: str = ""
) -> Checkpoint:
    unsigned = Checkpoint(seq, head, previous, time_ms, key.public, next_key, "")
    return structs.replace(unsigned, signature=key.sign(unsigned.message))


def decode_checkpoint(data: bytes | str) -> Checkpoint:
    """Raises ValueError."""
    return msgspec.json.decode(data, type=Checkpoint)
