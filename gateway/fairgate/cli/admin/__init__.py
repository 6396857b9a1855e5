"""Commands for daily work over the admin API.

A command takes `connection.admin_command` as its last decorator. It then gets a `Client` as `admin`
and an `Output` as `out`. Parameters are named for the API's fields, so that a refusal can name the
option at fault. `client`, `target` and `local` are imported only when a command runs.
"""

import click

from fairgate.cli.admin.allowlists import allowlists
from fairgate.cli.admin.budgets import budgets
from fairgate.cli.admin.fairshare import fairshare
from fairgate.cli.admin.keys import keys
from fairgate.cli.admin.orgs import orgs
from fairgate.cli.admin.projects import projects
from fairgate.cli.admin.roles import whoami
from fairgate.cli.admin.spend import spend
from fairgate.cli.admin.teams import teams
from fairgate.cli.admin.upstreams import upstreams
from fairgate.cli.admin.users import users

COMMANDS: tuple[click.Command, ...] = (
    whoami,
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
