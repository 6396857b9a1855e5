"""Importing a module declares its pages."""

from fairgate.admin.console.pages import audit, budgets, keys, members, overview, own, spend, teams
from fairgate.admin.console.pages import cluster as running
from fairgate.admin.console.pages import sign_in as entrance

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
