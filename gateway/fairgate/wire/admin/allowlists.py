"""Operations on the lists of networks from which keys work."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fairgate.wire.admin.fields import Page
from fairgate.wire.admin.operation import FILTERED, Command, Operation
from fairgate.wire.admin.permissions import Permission

MAX_CIDRS = 256

_KINDS = "KIND is org, team or key (named by its id)."


class Allowlist(Struct, frozen=True, forbid_unknown_fields=True):
    """A key is named by its id. An empty `cidrs` stands for no list."""

    kind: Literal["org", "team", "key"]
    name: str
    cidrs: Annotated[tuple[str, ...], Meta(max_length=MAX_CIDRS)]

    @property
    def path(self) -> str:
        return f"{self.kind}/{self.name}"


LIST_ALLOWLISTS = Operation(
    "GET /admin/allowlists",
    Permission.READ_ALLOWLISTS,
    "Lists the allow-lists of organisations, teams and keys.",
    tag="allowlists",
    query=Page,
    scoped_to=FILTERED,
    commands=[Command("allowlists list", "List allow-lists.", listing="allowlists")],
)
SET_ALLOWLIST = Operation(
    "PUT /admin/allowlists",
    Permission.WRITE_ALLOWLISTS,
    "Replaces an allow-list. An empty one removes it.",
    tag="allowlists",
    body=Allowlist,
    scoped_to="the admins of that organisation or team",
    commands=[
        Command(
            "allowlists set",
            "Allow these networks or addresses and no others.",
            arguments="kind name cidrs",
            epilog=_KINDS,
        ),
        Command(
            "allowlists delete",
            "Remove an allow-list.",
            arguments="kind name",
            fixed={"cidrs": []},
            done="Deleted the allow-list of {kind} {name}.",
            epilog=_KINDS,
        ),
    ],
    see="administration.md#allow-lists",
)
