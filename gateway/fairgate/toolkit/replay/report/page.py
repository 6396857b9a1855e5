"""One HTML page that needs nothing else: no script, font or image is loaded."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files

from fairgate.toolkit.replay.history import History
from fairgate.toolkit.replay.report import table
from fairgate.toolkit.replay.report.charts import Charts
from fairgate.toolkit.replay.report.summary import Summary

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'">"""

_WAITS = (
    "A wait lasts from arrival to first token, and refused requests have none. A pause is time "
    "in an engine without a slot. Cached is the part of the prompts that an engine already held."
)
_SHARES = (
    "Slot time and usage (cost, or tokens where there are no prices) are shares of all that was "
    "used. Contended is the share of slot time while every organisation had a backlog. "
    "Borrowed is the part of an organisation's slot time above its reservation."
)


def render_page(summary: Summary, history: History, inputs: Sequence[str]) -> str:
    """Returns the page. `inputs` are sentences on what was replayed, and how."""
    title = escape(f"Simulation of pool {summary.pool}")
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    charts = Charts(history)
    parts = [
        _HEAD,
        f"<title>{title}</title>\n<style>\n{style}</style>\n<main>\n<h1>{title}</h1>",
        _paragraph("Fairgate's real scheduler on simulated engines. No GPU was measured.", "flag"),
        _paragraph(table.setting(summary)),
        _list(table.notes(summary)),
        *_shares(summary, charts),
        *_waits(summary, charts),
        "<h2>What was replayed</h2>",
        _list(inputs),
        "</main>\n</html>\n",
    ]
    return "\n".join(parts)


def _shares(summary: Summary, charts: Charts) -> Iterator[str]:
    yield "<h2>Shares</h2>"
    yield _table(table.SHARE_COLUMNS, table.share_rows(summary))
    yield _paragraph(_SHARES, "hint")
    period = table.duration(charts.period)
    hint = f"Means over {period}. The dashed lines are the reservations, stacked in the same order."
    yield _figure("Slots in use", hint, charts, charts.pool_slots())
    if len(orgs := list(charts.org_slots())) > 1:
        yield "<h3>Each organisation alone</h3>"
        yield _paragraph("What is above its line is borrowed.", "hint")
        yield from (f"<h4>{escape(org)}</h4>\n{_wide(svg)}" for org, svg in orgs)


def _waits(summary: Summary, charts: Charts) -> Iterator[str]:
    yield "<h2>Waits</h2>"
    yield _table(table.WAIT_COLUMNS, table.wait_rows(summary))
    yield _paragraph(_WAITS, "hint")
    if svg := charts.waits():
        period = table.duration(charts.wait_period)
        hint = f"Of the requests that arrived in each {period}: the median, and faintly the p99."
        yield _figure("Time to first token", hint, charts, svg)
    if svg := charts.queue():
        hint = f"Requests that wait in the gateway, as means over {table.duration(charts.period)}."
        yield _figure("Queue length", hint, charts, svg)
    else:
        yield _paragraph("No request waited in the gateway's queue.")


def _figure(title: str, hint: str, charts: Charts, svg: str) -> str:
    names = (f'<li><i class="{c}"></i>{escape(str(t))}</li>' for t, c in charts.colours.items())
    legend = f'<ul class="legend">{"".join(names)}</ul>'
    return "\n".join((f"<h3>{title}</h3>", _paragraph(hint, "hint"), legend, _wide(svg)))


def _table(columns: table.Cells, rows: Iterable[table.Cells]) -> str:
    lines = [_row("th", columns), *(_row("td", cells) for cells in rows)]
    return _wide("<table>\n" + "\n".join(lines) + "\n</table>")


def _row(tag: str, cells: table.Cells) -> str:
    style = ' class="team"' if "/" in cells[0] else ""
    return f"<tr{style}>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _wide(content: str) -> str:
    return f'<div class="wide">{content}</div>'


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>' if style else f"<p>{escape(text)}</p>"
