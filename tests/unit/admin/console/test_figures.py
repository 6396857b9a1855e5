import subprocess
import tomllib
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from fairgate.admin.console import figures, snippets
from fairgate.admin.console import spending as charts
from fairgate.admin.console.figures import burn_of
from fairgate.records.budgets.definitions import BudgetView


def april(day, hour=0):
    return datetime(2026, 4, day, hour, tzinfo=UTC)


def burn(spent, limit, now=april(11), raised=0, until=None, soft=None):  # noqa: B008
    budget = BudgetView(
        kind="team",
        name="t",
        max_cost=Decimal(limit),
        soft_limit=soft,
        increase=Decimal(raised),
        increase_expires_at=until,
        limit=Decimal(limit + raised),
        spent=Decimal(spent),
        held=Decimal(0),
        remaining=Decimal(max(0, limit + raised - spent)),
        resets_at=datetime(2026, 5, 1, tzinfo=UTC),
    )
    return burn_of(budget, now.timestamp())


def test_a_forecast_carries_the_average_rate_to_the_periods_end():
    short = burn(100, 200)
    assert (short.rate, short.forecast) == (pytest.approx(10), pytest.approx(300))
    assert (short.state, short.runs_out) == ("short", april(21))
    assert (burn(100, 301).state, burn(100, 301, soft=99).state) == ("fine", "soft")
    assert (burn(100, 100).state, burn(0, 0).state, burn(0, 1).state) == ("spent", "spent", "fine")
    assert burn(100, 200, now=april(1, 6)).forecast is None


def test_a_raise_counts_only_while_it_lasts():
    assert burn(100, 150, raised=500, until=april(13)).runs_out == april(16)
    assert burn(100, 150, raised=500, until=april(25)).runs_out == april(25)
    assert burn(100, 150, raised=50, until=april(25)).runs_out == april(21)
    last_second = datetime(2026, 4, 30, 23, 59, 59, tzinfo=UTC)
    assert burn(100, 150, raised=500, until=last_second).runs_out is None


def test_a_chart_merges_the_smallest_series_and_loses_nothing():
    points = [("2026-04-02", f"team-{size}", size) for size in range(9)]
    chart = charts.daily(points, date(2026, 4, 1), date(2026, 4, 3), "usd")
    assert chart.series == ["team-8", "team-7", "team-6", "team-5", "team-4", charts.OTHERS]
    assert [column.total for column in chart.columns] == [0, 36, 0]
    assert (chart.peak.parts[-1], chart.ticks) == (6, [0, 10, 20, 30, 40])


@pytest.mark.parametrize(
    ("value", "unit", "written"),
    [
        (Decimal("0.000146"), "gpu_hours", "0.000146 GPU-hours"),
        (Decimal("1234.5678"), "gpu_hours", "1,235 GPU-hours"),
        (Decimal("99.999"), "gpu_hours", "100 GPU-hours"),
        (Decimal("0.0004"), "usd", "$0.0004"),
        (Decimal("1500"), "usd", "$1,500.00"),
        (9999, "tokens", "9,999 tokens"),
        (12_345_678, "tokens", "12.3M tokens"),
    ],
)
def test_amounts(value, unit, written):
    assert figures.amount(value, unit) == written


def test_a_shell_hands_codex_its_settings_whatever_the_model_is_called():
    model = 'it\'s $(a) "model"'
    script = 'codex() { printf "%s\\n" "$FAIRGATE_KEY" "$@"; }\n'
    script += snippets.codex("http://[::1]:8080", "fg-1", model)
    said = subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout
    *arguments, provider = said.splitlines()
    assert arguments == ["fg-1", "-m", model, "-c", "model_provider=fairgate", "-c"]
    assert tomllib.loads(provider)["model_providers"]["fairgate"]["base_url"].endswith(":8080/v1")
