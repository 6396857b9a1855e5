"""Commands for daily work over the admin API.

A command takes `connection.admin_command` as its last decorator. It then gets a `Client` as `admin`
and an `Output` as `out`. Parameters are named for the API's fields, so that a refusal can name the
option at fault. `exchange`, `target` and `local` are imported only when a command runs.
"""

import click

from fairgate.cli.admin.allowlists import allowlists
from fairgate.cli.admin.budgets import budgets
from fairgate.cli.admin.caller import console, whoami
from fairgate.cli.admin.cluster import fairshare, upstreams
from fairgate.cli.admin.keys import keys
from fairgate.cli.admin.spend import spend
from fairgate.cli.admin.tenants import orgs, projects, teams
from fairgate.cli.admin.users import users

COMMANDS: tuple[click.Command, ...] = (
    whoami,
    console,
    keys,
    orgs,
    teams,
    projects,
    users,
    allowlists,
    budgets,
    spend,
    fairshare,
    upstreams,
)
