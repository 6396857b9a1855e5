"""The results of a run as Markdown."""

import platform
import re
from pathlib import Path

import psutil

from .turns import CONNECTIONS

ROWS = (
    ("Added p50, small request (ms)", "small_added_p50_ms", ",.3f"),
    ("Added p99, small request (ms)", "small_added_p99_ms", ",.3f"),
    ("Added p50, 200 KB request (ms)", "agent_added_p50_ms", ",.3f"),
    ("Added p99, 200 KB request (ms)", "agent_added_p99_ms", ",.3f"),
    (f"CPU per request, {CONNECTIONS} connections (µs)", "request_cpu_us", ",.0f"),
    (f"Requests per second, {CONNECTIONS} connections", "requests_per_s", ",.0f"),
    ("CPU per streamed event (µs)", "event_cpu_us", ",.1f"),
    ("Events per client read (above 1: batched)", "events_per_read", ".2f"),
    ("Memory, idle (MB)", "idle_mb", ",.0f"),
    ("Memory, after load (MB)", "loaded_mb", ",.0f"),
    ("Time to ready (s)", "ready_s", ".2f"),
    ("Latency samples, small request", "small_samples", ","),
    ("Latency samples, 200 KB request", "agent_samples", ","),
)
OUTCOMES = {True: "met", False: "MISSED", None: "not measured"}


def machine():
    """Call this while the benchmark is idle: it also samples how busy other programs are."""
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return {
        "cpu": named[1] if named else platform.machine(),
        "cores": psutil.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "busy_percent": psutil.cpu_percent(interval=0.5),
    }


def render(results):
    figures = results["figures"]
    parts = (
        _figures({name: figures[name] for name in results["versions"]}),
        _baseline(figures["direct"]),
        _setting(results),
        verdicts(results["goals"]),
    )
    return "\n\n".join(parts)


def verdicts(goals):
    return table(("Target", "Measured", "At most", "Result"), map(_goal, goals))


def _figures(proxies):
    rows = [
        (title, *(format(figures[key], style) for figures in proxies.values()))
        for title, key, style in ROWS
    ]
    return table(("Measure", *proxies), rows)


def _baseline(direct):
    return (
        "The direct call takes {small_p50_ms:.3f} ms (p99 {small_p99_ms:.3f}) for the small "
        "request and {agent_p50_ms:.3f} ms (p99 {agent_p99_ms:.3f}) for 200 KB."
    ).format_map(direct)


def _setting(results):
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    caveat = "\nThis was a quick run: its figures are rough." if results["quick"] else ""
    return f"Versions: {versions}.\n{describe(results['machine'])}{caveat}"


def describe(machine):
    return (
        "Machine: {cpu}, {cores} cores, {memory_gb} GB, {system}, Python {python}; "
        "{busy_percent:.0f}% busy before the run."
    ).format_map(machine)


def _goal(verdict):
    return (
        verdict["title"] + (f": fairgate / {verdict['peer']}" if verdict["peer"] else ""),
        _number(verdict["measured"]),
        _number(verdict["limit"]),
        OUTCOMES[verdict["met"]],
    )


def _number(value):
    if value is None:
        return "-"
    return f"1/{1 / value:.3g}" if 0 < value < 0.1 else f"{value:.4g}"


def table(header, rows):
    rows = [header, *rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ("-" * first, *(":".rjust(width, "-") for width in others)))
    cells = ([title.ljust(first), *map(str.rjust, rest, others)] for title, *rest in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
