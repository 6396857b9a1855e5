"""Token counts, and how each API reports them."""

from msgspec import Struct


class Usage(Struct, frozen=True, gc=False):
    """`prompt` is the whole prompt: it includes `cached` and `cache_write`."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    cache_write: int = 0
    estimated: bool = False
