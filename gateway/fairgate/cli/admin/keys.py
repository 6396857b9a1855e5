"""`fairgate keys`."""

from datetime import UTC, datetime

import click

from fairgate.cli.admin.arguments import moment, not_a_secret, path
from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output, Record, minute, state


def _state(key: Record) -> str:
    expiry = key.get("expires_at")
    is_over = expiry and datetime.fromisoformat(expiry) <= datetime.now(UTC)
    return "expired" if is_over and not key.get("revoked_at") else state(key)


def _limits(key: Record) -> list[str]:
    return [f"{name}={key[name]}" for name in ("rpm", "tpm", "max_inflight") if key.get(name)]


_COLUMNS: Columns = {
    "id": "id",
    "team": "team",
    "name": "name",
    "prefix": "prefix",
    "state": _state,
    "project": "project",
    "owner": "owner",
    "class": lambda key: "batch" if key.get("class") == "batch" else "",
    "limits": _limits,
    "tags": "tags",
    "policy": "policy",
    "expires": lambda key: minute(key.get("expires_at")),
    "rotates": lambda key: (key.get("rotation") or {}).get("every"),
}

_id_argument = click.argument("key_id", metavar="ID", type=not_a_secret)


@click.group()
def keys() -> None:
    """Create, list, rotate and revoke API keys."""


@keys.command("list")
@click.option("--team", metavar="TEAM", help="Only this team's keys.")
@admin_command
def list_keys(admin: Client, out: Output, team: str | None) -> None:
    """List keys, oldest first, revoked ones included."""
    out.listing("keys", admin.listing("/keys", "keys", team=team), _COLUMNS)


@keys.command()
@click.option("--team", metavar="TEAM", required=True, help="The team that it is charged to.")
@click.option("--name", metavar="TEXT", help="A label.")
@click.option("--project", metavar="PROJECT", help="One of the team's projects.")
@click.option("--owner", metavar="USER", help="The key ends when this user leaves the team.")
@click.option(
    "--class",
    "class_",
    type=click.Choice(["interactive", "batch"]),
    help="batch lowers its priority.  [default: interactive]",
)
@click.option("--rpm", type=int, metavar="N", help="Requests a minute.")
@click.option("--tpm", type=int, metavar="N", help="Tokens a minute.")
@click.option("--max-inflight", type=int, metavar="N", help="Requests at once.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Can be repeated.")
@click.option("--policy", metavar="POLICY", help="In place of the team's.")
@click.option(
    "--expires-at", type=moment, metavar="WHEN", help="A date, an RFC 3339 time or, say, 720h."
)
@admin_command
def create(admin: Client, out: Output, class_: str | None, **fields: object) -> None:
    """Create a key, and print its secret."""
    key = admin.new_secret("/keys", {**fields, "class": class_}, "key")
    out.secret(key, "key", f"Created {key['id']}.")


@keys.command()
@_id_argument
@admin_command
def revoke(admin: Client, out: Output, key_id: str) -> None:
    """Revoke a key. Its running requests finish."""
    out.done(admin.call("DELETE", path("keys", key_id)), f"Revoked {key_id}.")


@keys.command()
@_id_argument
@click.option(
    "--grace-period",
    metavar="DURATION",
    help="How long the old secret goes on working, such as 24h.  [default: it stops at once]",
)
@admin_command
def rotate(admin: Client, out: Output, key_id: str, grace_period: str | None) -> None:
    """Give a key a new secret, and print it."""
    key = admin.new_secret(path("keys", key_id, "rotate"), {"grace_period": grace_period}, "key")
    end = minute(key.get("previous_expires_at"))
    old = f"Earlier secrets end by {end}." if grace_period else "Earlier secrets have ended."
    out.secret(key, "key", f"Rotated {key_id}. {old}")


@keys.command()
@_id_argument
@click.option("--every", metavar="DURATION", required=True, help="Such as 720h.")
@click.option(
    "--grace-period", metavar="DURATION", required=True, help="How long old secrets go on working."
)
@click.option("--target", metavar="vault:MOUNT/PATH#FIELD", required=True, help="Where they go.")
@admin_command
def schedule(admin: Client, out: Output, key_id: str, **fields: str) -> None:
    """Have new secrets delivered to Vault at intervals."""
    key = admin.call("PUT", path("keys", key_id, "rotation"), fields)
    out.done(key, f"{key_id} gets a new secret in {fields['target']} every {fields['every']}.")


@keys.command()
@_id_argument
@admin_command
def unschedule(admin: Client, out: Output, key_id: str) -> None:
    """Stop rotating a key. Its present secret stays."""
    key = admin.call("PUT", path("keys", key_id, "rotation"), {"every": "0s"})
    out.done(key, f"{key_id} is not rotated on a schedule.")
