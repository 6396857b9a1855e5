"""Spend reports: parse a query, add up the usage, render the result."""

from fairgate.accounting.reports.formats import CONTENT_TYPES, render
from fairgate.accounting.reports.query import Query, parse_query
from fairgate.accounting.reports.totals import Report, spend, user_ids, with_user_names
from fairgate.accounting.reports.visibility import Visibility

__all__ = [
    "CONTENT_TYPES",
    "Query",
    "Report",
    "Visibility",
    "parse_query",
    "render",
    "spend",
    "user_ids",
    "with_user_names",
]
