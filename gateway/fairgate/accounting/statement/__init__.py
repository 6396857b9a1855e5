"""Statements: a month's GPU-hours from Slurm, split into own use, borrowing and idle."""

from fairgate.accounting.statement.formats import CONTENT_TYPES, render_statement
from fairgate.accounting.statement.query import StatementQuery, parse_statement
from fairgate.accounting.statement.split import Statement, statement

__all__ = [
    "CONTENT_TYPES",
    "Statement",
    "StatementQuery",
    "parse_statement",
    "render_statement",
    "statement",
]
