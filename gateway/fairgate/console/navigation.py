"""The sections of the console, and who is offered which."""

from collections.abc import Callable

from fairgate.tenancy.access import Permission, Principal

Link = tuple[str, str, str]  # icon, label, path


def oversees(me: Principal) -> bool:
    """Whether they see more than what is their own."""
    return bool(me.roles_with(Permission.READ_SPEND))


def holds_keys(me: Principal) -> bool:
    return me.name is not None and (me.may_somewhere(Permission.CREATE_KEYS) or not oversees(me))


def sees_shares(me: Principal) -> bool:
    return any(role.team is None for role in me.roles_with(Permission.READ_FAIRSHARE))


def _has(permission: Permission) -> Callable[[Principal], bool]:
    return lambda me: bool(me.roles_with(permission))


_SECTIONS: dict[str, list[tuple[Link, Callable[[Principal], bool]]]] = {
    "": [
        (("overview", "Overview", "/ui/"), oversees),
        (("terminal", "My access", "/ui/me"), holds_keys),
    ],
    "Usage": [
        (("chart", "Spend", "/ui/spend"), lambda me: True),
        (("gauge", "Budgets", "/ui/budgets"), oversees),
        (("share", "Fair share", "/ui/fairshare"), sees_shares),
    ],
    "Access": [
        (("key", "Keys", "/ui/keys"), oversees),
        (("teams", "Teams", "/ui/teams"), _has(Permission.READ_TEAMS)),
        (("person", "Members", "/ui/members"), _has(Permission.READ_USERS)),
    ],
    "Operations": [
        (("pulse", "Health", "/ui/health"), _has(Permission.READ_GATEWAY)),
        (("shield", "Audit log", "/ui/audit"), _has(Permission.READ_AUDIT)),
    ],
}


def sections_for(me: Principal) -> dict[str, list[Link]]:
    offered = {name: [link for link, may in links if may(me)] for name, links in _SECTIONS.items()}
    return {name: links for name, links in offered.items() if links}
