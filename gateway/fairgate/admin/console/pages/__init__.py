"""Importing a module declares its pages."""

from fairgate.admin.console.pages import (
    audit,
    budgets,
    cluster,
    keys,
    members,
    overview,
    own,
    sign_in,
    spend,
    teams,
)

__all__ = [
    "audit",
    "budgets",
    "cluster",
    "keys",
    "members",
    "overview",
    "own",
    "sign_in",
    "spend",
    "teams",
]
