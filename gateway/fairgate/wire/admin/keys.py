"""Operations on virtual keys."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fairgate.wire.admin.fields import Page, about
from fairgate.wire.admin.operation import FILTERED, Command, Operation
from fairgate.wire.admin.permissions import Permission

MAX_TAGS = 8
MAX_GUARDRAILS = 16

_RATES = "budgets.md#rate-limits"
_HOLDERS = "the team's admins, the owner"


class KeySettings(Struct, frozen=True, kw_only=True, rename={"class_": "class"}):
    """What is chosen for a key when it is created, and is shown with it afterwards.

    A new field needs a default here, and a column of its name in `api_keys`. The column of a
    time `x_at` is `x_ms`.
    """

    class_: Annotated[
        Literal["interactive", "batch"],
        about("Class", "batch lowers the priority of all its requests."),
    ] = "interactive"
    project: Annotated[str | None, about("Project", "One of the team's projects.")] = None
    owner: Annotated[
        str | None,
        about(
            "Owner",
            "A member or an admin of the team. The key ends when this user leaves it.",
            metavar="USER",
            needs=Permission.CONFIGURE_KEYS,
            personal=True,
        ),
    ] = None
    rpm: Annotated[int, Meta(ge=0, le=10**9), about("Requests a minute", see=_RATES)] = 0
    tpm: Annotated[int, Meta(ge=0, le=10**12), about("Tokens a minute", see=_RATES)] = 0
    max_inflight: Annotated[int, Meta(ge=0, le=10**6), about("Requests at once", see=_RATES)] = 0
    tags: Annotated[
        tuple[str, ...],
        Meta(max_length=MAX_TAGS),
        about("Tags", "Tags for all its requests.", flag="--tag", see="budgets.md#tags"),
    ] = ()
    policy: Annotated[
        str | None,
        about(
            "Policy",
            "A configured policy, in place of the team's.",
            needs=Permission.CONFIGURE_KEYS,
            see="budgets.md#policies",
        ),
    ] = None
    guardrails: Annotated[
        tuple[str, ...],
        Meta(max_length=MAX_GUARDRAILS),
        about(
            "Guardrails",
            "Configured guardrails, beyond those of its team and organisation.",
            flag="--guardrail",
            see="guardrails.md",
        ),
    ] = ()
    expires_at: Annotated[
        Annotated[datetime, Meta(tz=True)] | None, about("Last day", "When it stops working.")
    ] = None


class NewKey(KeySettings, frozen=True, forbid_unknown_fields=True):
    """A limit of zero is none. `owner` is a user's name."""

    team: Annotated[str, about("Team", "The team that it is charged to.")]
    name: Annotated[str, about("Name", "A label.", metavar="TEXT", personal=True)] = ""


class KeyQuery(Page, frozen=True, kw_only=True):
    team: Annotated[str | None, about("Team", "Only this team's keys.")] = None
    owner: Annotated[str | None, about("Owner", "Only this user's keys.", metavar="USER")] = None
    search: Annotated[
        Annotated[str, Meta(max_length=200)] | None,
        about("Search", "A part of a key's name, id, prefix, project or owner.", metavar="TEXT"),
    ] = None
    state: Annotated[
        Literal["active", "ended"] | None, about("State", "An ended key is revoked or expired.")
    ] = None
    order: Annotated[Literal["asc", "desc"], about("Order", "desc puts the newest first.")] = "asc"


class Grace(Struct, frozen=True, forbid_unknown_fields=True):
    grace_period: Annotated[
        str,
        about(
            "The old secret stops working",
            "How long the old secret goes on working, such as 24h. Without it, it stops at once.",
            metavar="DURATION",
        ),
    ] = "0s"


class NewSchedule(Struct, frozen=True, forbid_unknown_fields=True):
    """`every` of "0s" clears the schedule."""

    every: Annotated[str, about("Every", "Such as 720h.", metavar="DURATION")]
    grace_period: Annotated[
        str, about("Grace period", "How long old secrets go on working.", metavar="DURATION")
    ] = ""
    target: Annotated[
        str, about("Target", "Where new secrets go.", metavar="vault:MOUNT/PATH#FIELD")
    ] = ""


LIST_KEYS = Operation(
    "GET /admin/keys",
    Permission.READ_KEYS,
    "Lists keys, oldest first by default, without their secrets.",
    tag="keys",
    query=KeyQuery,
    scoped_to=FILTERED,
    commands=[
        Command("keys list", "List keys, oldest first, revoked ones included.", listing="keys")
    ],
)
GET_KEY = Operation(
    "GET /admin/keys/{key_id}",
    Permission.READ_KEYS,
    "Shows a key, without its secret.",
    tag="lookups",
    scoped_to="the team's admins and viewers, the owner",
    commands=[Command("keys show", "Show every field of a key.", arguments="key_id=ID")],
)
# It tells what /v1/usage tells the key's holder, so it takes the right to get a new secret.
GET_REMAINDERS = Operation(
    "GET /admin/keys/{key_id}/budgets",
    Permission.WRITE_KEYS,
    "Shows what remains of every budget over a working key.",
    tag="lookups",
    scoped_to=_HOLDERS,
    commands=[
        Command(
            "keys budgets",
            "Show what remains of every budget over a key.",
            arguments="key_id=ID",
            listing="budgets",
        )
    ],
)
CREATE_KEY = Operation(
    "POST /admin/keys",
    Permission.CREATE_KEYS,
    "Creates a key. One that a member creates is owned by that member.",
    tag="keys",
    body=NewKey,
    scoped_to="the team's admins and members",
    status=201,
    commands=[
        Command(
            "keys create", "Create a key, and print its secret.", secret="key", done="Created {id}."
        )
    ],
    form="/ui/keys/new",
    see="administration.md#keys",
)
REVOKE_KEY = Operation(
    "DELETE /admin/keys/{key_id}",
    Permission.WRITE_KEYS,
    "Revokes a key. Its running requests finish.",
    tag="keys",
    scoped_to=_HOLDERS,
    commands=[
        Command(
            "keys revoke",
            "Revoke a key. Its running requests finish.",
            arguments="key_id=ID",
            done="Revoked {key_id}.",
        )
    ],
    form="/ui/keys/{key_id}/revoke",
)
ROTATE_KEY = Operation(
    "POST /admin/keys/{key_id}/rotate",
    Permission.WRITE_KEYS,
    "Gives a key a new secret. The old one works until the grace period ends.",
    tag="keys",
    body=Grace,
    scoped_to=_HOLDERS,
    commands=[
        Command(
            "keys rotate",
            "Give a key a new secret, and print it.",
            arguments="key_id=ID",
            secret="key",
        )
    ],
    form="/ui/keys/{key_id}/rotate",
    see="administration.md#rotation",
)
SCHEDULE_ROTATION = Operation(
    "PUT /admin/keys/{key_id}/rotation",
    Permission.WRITE_KEYS,
    "Has a key's secret replaced at intervals and delivered to Vault.",
    tag="keys",
    body=NewSchedule,
    scoped_to=_HOLDERS,
    commands=[
        Command(
            "keys schedule",
            "Have new secrets delivered to Vault at intervals.",
            arguments="key_id=ID",
            required=("grace_period", "target"),
            done="{key_id} gets a new secret in {target} every {every}.",
        ),
        Command(
            "keys unschedule",
            "Stop rotating a key. Its present secret stays.",
            arguments="key_id=ID",
            fixed={"every": "0s"},
            done="{key_id} is not rotated on a schedule.",
        ),
    ],
    see="administration.md#on-a-schedule",
)
