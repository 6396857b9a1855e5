"""Roles, and what each permits where. No I/O.

A role holds its permissions in its scope and in everything below it. A user also holds the
permissions in `OWN` on what they own, whatever their roles.
"""

from enum import Enum
from typing import Literal

from msgspec import Struct

RoleName = Literal["proxy_admin", "proxy_viewer", "org_admin", "team_admin", "member", "viewer"]


class Permission(Enum):
    """The value completes the sentence "You may not ..."."""

    READ_SELF = "describe yourself or this API"
    READ_ORGS = "read organisations"
    WRITE_ORGS = "create or disable organisations"
    READ_TEAMS = "read teams, projects or model lists"
    WRITE_TEAMS = "create or disable teams"
    WRITE_PROJECTS = "create or disable projects"
    WRITE_MODELS = "set model lists"
    READ_USERS = "read users or their roles"
    CREATE_USERS = "create users"
    DISABLE_USERS = "disable or enable users"
    PERSONAL_DATA = "export or erase a person's data"
    MANAGE_TOKENS = "manage admin tokens"
    GRANT_ROLES = "grant or remove members and viewers"
    GRANT_ADMINS = "grant or remove administrators"
    READ_KEYS = "read keys"
    CREATE_KEYS = "create keys"
    CONFIGURE_KEYS = "choose a key's owner or policy, or lift its limits"
    WRITE_KEYS = "revoke or rotate keys"
    READ_ALLOWLISTS = "read allow-lists"
    WRITE_ALLOWLISTS = "set allow-lists"
    READ_BUDGETS = "read budgets"
    WRITE_BUDGETS = "change budgets"
    READ_SPEND = "read spend"
    READ_FAIRSHARE = "read fair share"
    READ_AUDIT = "read the audit log"
    READ_GATEWAY = "read what concerns the whole gateway"
    WRITE_GATEWAY = "change what concerns the whole gateway"


OWN = frozenset(
    {
        Permission.READ_SELF,
        Permission.READ_USERS,
        Permission.MANAGE_TOKENS,
        Permission.READ_KEYS,
        Permission.WRITE_KEYS,
        Permission.READ_ALLOWLISTS,
        Permission.READ_BUDGETS,
        Permission.READ_SPEND,
    }
)
_MEMBER = {Permission.READ_ORGS, Permission.READ_TEAMS, Permission.CREATE_KEYS}
_VIEWER = {
    Permission.READ_ORGS,
    Permission.READ_TEAMS,
    Permission.READ_KEYS,
    Permission.READ_ALLOWLISTS,
    Permission.READ_BUDGETS,
    Permission.READ_SPEND,
    Permission.READ_FAIRSHARE,
}
_TEAM_ADMIN = _VIEWER | {
    Permission.WRITE_PROJECTS,
    Permission.WRITE_MODELS,
    Permission.READ_USERS,
    Permission.GRANT_ROLES,
    Permission.CREATE_KEYS,
    Permission.CONFIGURE_KEYS,
    Permission.WRITE_KEYS,
    Permission.WRITE_ALLOWLISTS,
    Permission.WRITE_BUDGETS,
}
_ORG_ADMIN = _TEAM_ADMIN | {
    Permission.WRITE_TEAMS,
    Permission.CREATE_USERS,
    Permission.GRANT_ADMINS,
    Permission.READ_AUDIT,
}
PERMISSIONS: dict[RoleName, set[Permission]] = {
    "proxy_admin": set(Permission),
    "proxy_viewer": _VIEWER
    | {Permission.READ_USERS, Permission.READ_AUDIT, Permission.READ_GATEWAY},
    "org_admin": _ORG_ADMIN,
    "team_admin": _TEAM_ADMIN,
    "member": _MEMBER,
    "viewer": _VIEWER,
}


class Scope(Struct, frozen=True):
    """Where something belongs."""

    org: str | None = None
    team: str | None = None
    owner_id: str | None = None


# Only proxy roles cover it. What does not exist is placed here too, so that everyone else gets
# the same refusal for it as for something of another organisation.
EVERYWHERE = Scope()


class Role(Struct, frozen=True):
    """A role on a team also names the team's organisation."""

    role: RoleName
    org: str | None = None
    team: str | None = None

    @property
    def scope(self) -> Scope:
        return Scope(self.org, self.team)

    def covers(self, scope: Scope) -> bool:
        if self.team is not None:
            return self.team == scope.team
        return self.org is None or self.org == scope.org


class Reach(Struct, frozen=True):
    """What a listing may show: whatever belongs to any of these."""

    orgs: frozenset[str] = frozenset()
    teams: frozenset[str] = frozenset()
    user_ids: frozenset[str] = frozenset()


class Principal(Struct, frozen=True):
    """`id` is the actor that changes name."""

    id: str
    name: str | None
    roles: tuple[Role, ...]

    def roles_with(self, permission: Permission) -> list[Role]:
        return [role for role in self.roles if permission in PERMISSIONS[role.role]]

    def may(self, permission: Permission, scope: Scope) -> bool:
        if permission in OWN and scope.owner_id == self.id:
            return True
        return any(role.covers(scope) for role in self.roles_with(permission))

    def may_somewhere(self, permission: Permission) -> bool:
        return permission in OWN or bool(self.roles_with(permission))

    def reach(self, permission: Permission) -> Reach | None:
        """None stands for everything."""
        if self.may(permission, EVERYWHERE):
            return None
        roles = self.roles_with(permission)
        return Reach(
            frozenset(role.org for role in roles if role.org and not role.team),
            frozenset(role.team for role in roles if role.team),
            frozenset([self.id] if permission in OWN else []),
        )


MASTER = Principal("master", None, (Role("proxy_admin"),))
