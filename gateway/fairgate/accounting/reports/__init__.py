"""Spend reports: parse a query, add up the records, render the result."""

from fairgate.accounting.reports.formats import CONTENT_TYPES, render
from fairgate.accounting.reports.query import Query, parse_query
from fairgate.accounting.reports.totals import Report, spend

__all__ = ["CONTENT_TYPES", "Query", "Report", "parse_query", "render", "spend"]
