"""Spend reports: parse a query, add up the usage, render the result."""

from fairgate.records.accounting.reports.formats import CONTENT_TYPES, render
from fairgate.records.accounting.reports.query import Query, Visibility, parse_query
from fairgate.records.accounting.reports.totals import Report, spend, user_ids, with_user_names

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
