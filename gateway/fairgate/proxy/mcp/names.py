"""`server__tool`: names that model APIs accept. No I/O.

Such a name belongs to the longest server name that it starts with. That depends on the
configuration alone, so no server can take a name from another, whatever tools it lists.
"""

import re
from collections.abc import Collection
from hashlib import sha256
from itertools import count

SEPARATOR = "__"
MAX_CHARS = 64

_HASH_CHARS = 8
_PLAIN = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_CHARS}}}")


def owner(alias: str, servers: Collection[str]) -> str | None:
    return max((s for s in servers if alias.startswith(s + SEPARATOR)), key=len, default=None)


def aliases(server: str, tools: Collection[str], servers: Collection[str]) -> dict[str, str]:
    """Each tool by its alias. One that is too long, has a dot or is ambiguous ends in a hash."""
    table, awkward = {}, []
    for tool in sorted(tools):
        alias = server + SEPARATOR + tool
        if _PLAIN.fullmatch(alias) and owner(alias, servers) == server:
            table[alias] = tool
        else:
            awkward.append(tool)
    for tool in awkward:
        stem = (server + SEPARATOR + tool.replace(".", "_"))[: MAX_CHARS - _HASH_CHARS - 1] + "_"
        if owner(stem, servers) != server:
            stem = server + SEPARATOR
        tries = (sha256(f"{n} {tool}".encode()).hexdigest()[:_HASH_CHARS] for n in count())
        table[next(stem + ending for ending in tries if stem + ending not in table)] = tool
    return table
