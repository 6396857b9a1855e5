"""What is derived from an operation: its command's options and its form's controls."""

import subprocess
import sys
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

import click
import pytest
from msgspec import Meta, Struct

from fairgate.admin.console.forms import Values, field_of
from fairgate.admin.inputs import from_texts
from fairgate.cli.admin.commands import build_command
from fairgate.wire.admin.catalog import OPERATIONS
from fairgate.wire.admin.fields import about
from fairgate.wire.admin.operation import Command, Operation
from fairgate.wire.admin.permissions import Permission
from tests.system.docs.operation_tables import command_named

WITH_COMMANDS = [operation for operation in OPERATIONS if operation.commands]


class EveryKind(Struct, forbid_unknown_fields=True):
    text: Annotated[str, about("A text", "Any.")]
    choice: Literal["z", "a"] = "z"
    integer: Annotated[int, Meta(ge=0)] | None = None
    amount: Decimal | None = None
    switch: bool = True
    time: Annotated[datetime, Meta(tz=True)] | None = None
    items: Annotated[tuple[str, ...], about("Items", flag="--item")] = ()


EVERY_KIND = Operation("PUT /admin/things", Permission.READ_SELF, "Sets.", tag="t", body=EveryKind)


@pytest.mark.parametrize("operation", WITH_COMMANDS, ids=lambda operation: operation.route)
def test_every_input_is_an_argument_or_an_option_of_the_command(operation):
    declared, *shortcuts = operation.commands
    assert declared.fixed is None
    assert all(each.fixed for each in shortcuts)
    parameters = command_named(declared.name).params
    flags = [flag for each in parameters if isinstance(each, click.Option) for flag in each.opts]
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    as_options = {
        each.name
        for each in operation.inputs
        if (each.flag or f"--{each.name.replace('_', '-')}") in flags
    }
    as_arguments = {each.partition("=")[0] for each in declared.arguments.split()}
    wanted = {each.name for each in operation.inputs if not each.paging}
    assert wanted - as_options == as_arguments
    assert len(arguments) == len(as_arguments)
    # A field named like an option of the connection, such as `timeout`, would be swallowed by it.
    assert len({each.name for each in parameters}) == len(parameters)


def test_only_reports_that_have_other_ways_lack_a_command():
    assert {operation.path for operation in OPERATIONS if not operation.commands} == {
        "/admin/usage.csv",
        "/admin/statement",
        "/admin/audit/verify",
        "/admin/openapi.json",
    }


def test_each_kind_of_field_becomes_an_option_that_is_not_sent_unless_given():
    command = build_command(EVERY_KIND, Command("things set", "Set."))

    def parsed(line):
        given = command.make_context("set", line.split()).params
        return [given[each.attribute] for each in EVERY_KIND.fields]

    assert parsed("--text t") == ["t", None, None, None, None, None, ()]
    line = "--text t --choice a --integer 0 --amount 0.10 --no-switch --time 2999-01-01 --item x"
    assert parsed(line) == ["t", "a", 0, "0.10", False, "2999-01-01T00:00:00Z", ("x",)]


def test_each_kind_of_field_becomes_a_control_that_reads_back():
    controls = [field_of(each) for each in EVERY_KIND.fields]
    assert [each.kind for each in controls] == [
        *("text", "select", "number", "number", "select", "date", "text")
    ]
    assert (controls[0].label, controls[0].hint, controls[0].required) == ("A text", "Any.", True)
    assert (list(controls[1].choices), controls[4].default) == (["z", "a"], "True")
    typed = ["t", "a", "0", "0.10", "False", "2999-01-01", "x, y"]
    sent = Values({each.name: [text] for each, text in zip(controls, typed, strict=True)})
    given = {each.name: sent.value(each) for each in EVERY_KIND.fields}
    end = datetime.fromisoformat("2999-01-01T23:59:59Z")
    expected = EveryKind("t", "a", 0, Decimal("0.10"), False, end, ("x", "y"))
    assert from_texts("field", given, EveryKind) == expected


def test_a_body_must_forbid_unknown_fields():
    class Lax(Struct):
        name: str

    with pytest.raises(TypeError, match="must forbid unknown fields"):
        Operation("PUT /admin/things", Permission.READ_SELF, "Sets.", tag="t", body=Lax)


def test_the_operations_import_nothing_from_the_other_packages():
    probe = "import sys, fairgate.wire.admin.catalog; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    ours = {name for name in modules if name.startswith("fairgate.")}
    others = {name for name in ours if not name.startswith("fairgate.wire.admin")}
    assert others == {"fairgate.wire", "fairgate.wire.errors"}
