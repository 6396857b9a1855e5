"""`fairgate users`, with their roles and tokens."""

from typing import get_args

import click

from fairgate.cli.admin.arguments import not_a_secret, path
from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.options import confirm, yes_option
from fairgate.cli.output import Columns, Output, fields, minute, print_json, state
from fairgate.infra.config.schema.identity import Role

_USERS: Columns = {
    "name": "name",
    "id": "id",
    "state": state,
    "created": lambda user: minute(user.get("created_at")),
}
_REMAINS: Columns = {
    "export": "export",
    "prefix": "prefix",
    "holds": "holds",
    "from": "first_day",
    "to": "last_day",
    "locked until": lambda remnant: remnant.get("locked_until") or "no lock",
}
_TOKENS: Columns = {
    "id": "id",
    "name": "name",
    "prefix": "prefix",
    "state": state,
    "created": lambda token: minute(token.get("created_at")),
}

_role_argument = click.argument("role", metavar="ROLE", type=click.Choice(get_args(Role)))
_org_option = click.option("--org", metavar="ORG", help="For org_admin or viewer.")
_team_option = click.option("--team", metavar="TEAM", help="For team_admin, member or viewer.")
_EPILOG = f"ROLE is one of {', '.join(get_args(Role))}."


@click.group()
def users() -> None:
    """Manage users, their roles and their admin tokens."""


@users.command("list")
@admin_command
def list_users(admin: Client, out: Output) -> None:
    """List users."""
    out.listing("users", admin.listing("/users", "users"), _USERS)


@users.command()
@click.argument("name")
@admin_command
def create(admin: Client, out: Output, name: str) -> None:
    """Create a user without roles, or enable a disabled one."""
    out.done(admin.call("POST", "/users", {"name": name}), f"Created user {name}.")


@users.command()
@click.argument("name")
@yes_option
@admin_command
def disable(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Disable a user, who loses their roles, tokens and keys."""
    confirm(f"Disable {name}, and end their roles, tokens and keys for good?", yes=yes)
    out.done(admin.call("DELETE", path("users", name)), f"Disabled user {name}.")


@users.command("revoke-jwt")
@click.argument("name")
@admin_command
def revoke_jwt(admin: Client, out: Output, name: str) -> None:
    """Refuse a user's access tokens from the provider."""
    key = admin.call("DELETE", path("users", name, "jwt"))
    out.done(key, f"The access tokens of {name} are refused from now on.")


@users.command("restore-jwt")
@click.argument("name")
@admin_command
def restore_jwt(admin: Client, out: Output, name: str) -> None:
    """Accept a user's access tokens again."""
    key = admin.call("PUT", path("users", name, "jwt"))
    out.done(key, f"The access tokens of {name} are accepted again.")


@users.command()
@click.argument("name")
@yes_option
@admin_command
def unbind(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Untie a user from their account at the provider."""
    confirm(f"Give {name}, with their roles, to the next account that has this name?", yes=yes)
    out.done(admin.call("DELETE", path("users", name, "identities")), f"Unbound user {name}.")


@users.command()
@click.argument("name")
@admin_command
def export(admin: Client, out: Output, name: str) -> None:
    """Print everything that is held about a person, as JSON."""
    dossier, *later = admin.pages(path("users", name, "export"))
    for part in ("requests", "audit"):
        dossier[part] = [each for page in (dossier, *later) for each in admin.records(page, part)]
    print_json(dossier)


@users.command()
@click.argument("name")
@yes_option
@admin_command
def erase(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Disable a user and remove what names them, for good."""
    confirm(f"Erase {name}? This cannot be undone.", yes=yes)
    answer = admin.call("POST", path("users", name, "erase"))
    alias, remains = admin.field(answer, "name", str), admin.records(answer, "remains")
    out.done(answer, f"Erased {name}. Their usage stays, under {alias}.")
    if remains and not out.as_json:
        click.echo("These exported objects remain:")
        out.table(answer, remains, _REMAINS)


@users.group()
def roles() -> None:
    """Grant, list and remove a user's roles."""


@roles.command("list")
@click.argument("user")
@admin_command
def list_roles(admin: Client, out: Output, user: str) -> None:
    """List a user's roles."""
    granted = admin.listing(path("users", user, "roles"), "roles")
    out.listing("roles", granted, fields("role org team"))


@roles.command(epilog=_EPILOG)
@click.argument("user")
@_role_argument
@_org_option
@_team_option
@admin_command
def grant(admin: Client, out: Output, user: str, **role: str | None) -> None:
    """Grant a role."""
    answer = admin.call("PUT", path("users", user, "roles"), role)
    out.done(answer, f"{user} is now {_describe(**role)}.")


@roles.command(epilog=_EPILOG)
@click.argument("user")
@_role_argument
@_org_option
@_team_option
@admin_command
def remove(admin: Client, out: Output, user: str, **role: str | None) -> None:
    """Remove a role. A user who leaves a team loses their keys in it."""
    answer = admin.call("DELETE", path("users", user, "roles"), None, **role)
    out.done(answer, f"{user} is no longer {_describe(**role)}.")


def _describe(role: str | None, org: str | None, team: str | None) -> str:
    return f"{role} of {team or org or 'the gateway'}"


@users.group()
def tokens() -> None:
    """Create, list and revoke a user's admin tokens."""


@tokens.command("list")
@click.argument("user")
@admin_command
def list_tokens(admin: Client, out: Output, user: str) -> None:
    """List a user's tokens."""
    out.listing("tokens", admin.listing(path("users", user, "tokens"), "tokens"), _TOKENS)


@tokens.command("create")
@click.argument("user")
@click.option("--name", metavar="TEXT", help="A label.")
@admin_command
def create_token(admin: Client, out: Output, user: str, name: str | None) -> None:
    """Create a token, and print its secret."""
    token = admin.new_secret(path("users", user, "tokens"), {"name": name}, "token")
    out.secret(token, "token", f"Created {token['id']} for {user}.")


@tokens.command("revoke")
@click.argument("user")
@click.argument("token_id", metavar="ID", type=not_a_secret)
@admin_command
def revoke_token(admin: Client, out: Output, user: str, token_id: str) -> None:
    """Revoke a token."""
    out.done(admin.call("DELETE", path("users", user, "tokens", token_id)), f"Revoked {token_id}.")
