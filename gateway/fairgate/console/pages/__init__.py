"""Importing a module declares its pages."""

from fairgate.console.pages import (
    audit,
    budgets,
    entrance,
    keys,
    members,
    overview,
    own,
    running,
    spend,
    teams,
)

__all__ = [
    "audit",
    "budgets",
    "entrance",
    "keys",
    "members",
    "overview",
    "own",
    "running",
    "spend",
    "teams",
]
