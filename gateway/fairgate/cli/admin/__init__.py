"""Commands for daily work over the admin API.

`wire.admin` declares them, `commands` makes click commands of the declarations, and `custom` has
the few that print in a way of their own. `exchange` and `target` are imported only when a command
runs, so that help is quick.
"""

import click

from fairgate.cli.admin.commands import build_command
from fairgate.cli.admin.custom import CUSTOM
from fairgate.wire.admin.catalog import GROUPS, OPERATIONS


def _commands() -> tuple[click.Command, ...]:
    groups = {"": click.Group()}
    for name, help_text in GROUPS.items():
        parent, _, word = name.rpartition(" ")
        groups[name] = click.Group(word, help=help_text)
        groups[parent].add_command(groups[name])
    for operation in OPERATIONS:
        for declared in operation.commands:
            parent = declared.name.rpartition(" ")[0]
            if parent != "audit":  # `cli.audit` has that group, whose others need no gateway
                command = build_command(operation, declared, CUSTOM.get(declared.name))
                groups[parent].add_command(command)
    return tuple(groups[""].commands.values())


COMMANDS = _commands()
