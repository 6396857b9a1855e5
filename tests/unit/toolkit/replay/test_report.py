from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from fairgate.toolkit.replay.cluster import Hardware
from fairgate.toolkit.replay.history import Level, percentile
from fairgate.toolkit.replay.report import table
from fairgate.toolkit.replay.report.page import render_page
from fairgate.toolkit.replay.report.summary import summarise
from fairgate.toolkit.replay.run import replay
from fairgate.toolkit.replay.workload import Client, Request, Tenant
from tests.bench.fairness.setting import LARGE, SMALL, cluster

SPAN = st.tuples(st.integers(0, 12), st.integers(0, 12)).map(sorted).map(tuple)
TEN_SECONDS = Request(0.0, 1, 500)


@given(st.lists(SPAN), SPAN, st.integers(1, 3))
def test_a_level_agrees_with_counting_second_by_second(spans, window, count):
    counts = [sum(start <= second < end for start, end in spans) for second in range(12)]
    level = Level(spans)
    assert level.area([window]) == sum(counts[slice(*window)])
    assert level.area_above(count) == sum(max(0, each - count) for each in counts)
    seconds = [second for span in level.at_least(count) for second in range(*span)]
    assert seconds == [second for second, each in enumerate(counts) if each >= count]


def test_a_percentile_is_by_nearest_rank():
    assert [percentile(range(1, 201), rank) for rank in (0, 50, 99, 100)] == [1, 100, 198, 200]
    assert percentile([], 50) is None


def report(pool, *clients):
    history = replay(pool, clients)
    return summarise(history, pool), history


def test_shares_borrowing_and_utilisation_add_up():
    summary, _ = report(
        cluster(16, 1),
        Client(Tenant(SMALL), "key", [TEN_SECONDS] * 6),
        Client(Tenant(LARGE, "a"), "key", [TEN_SECONDS]),
        Client(Tenant(LARGE, "b"), "key", [TEN_SECONDS]),
    )
    large, small = summary.orgs
    assert summary.utilisation == pytest.approx(8 / 16, abs=0.005)
    assert (small.reserved, small.requests, small.refused) == (3, 6, {})
    assert (small.slot_share, small.usage_share) == pytest.approx((0.75, 0.75), abs=0.005)
    assert (small.borrowed_part, large.borrowed_part) == pytest.approx((0.5, 0), abs=0.005)
    assert list(table.share_rows(summary))[:2] == [
        (LARGE, "13 (81.2%)", "25.0%", "-", "0.0%", "25.0%", "25.0%"),
        (f"{LARGE}/a", "", "12.5%", "-", "", "12.5%", "12.5%"),
    ]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_escapes_names_and_loads_nothing():
    hostile = '"><script src=x>'
    clients = [Client(Tenant(org, hostile), "key", [TEN_SECONDS] * 20) for org in (LARGE, SMALL)]
    summary, history = report(cluster(16, 2), *clients)
    html = render_page(replace(summary, pool=hostile, model=hostile), history, [hostile])
    page = Page(html)
    assert page.tags.count("svg") == 5
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert not any(mark in html for mark in ("url(", "@import", "://"))
    assert f"Simulation of pool {hostile}" in page.text


@pytest.mark.parametrize(
    "requests",
    [[Request(0, 9999, 1)], [Request(0, 1, 0)], [Request(0, 1, 1), Request(1e9, 1, 1)]],
    ids=["all refused", "an instant", "thirty years"],
)
def test_odd_replays_can_be_drawn(requests):
    pool = cluster(1, 1, hardware=Hardware(kv_tokens=512))
    summary, history = report(pool, Client(Tenant(SMALL), "key", requests))
    html = render_page(summary, history, [])
    assert "No request waited" in html
    assert "nan" not in html.lower().replace("tenant", "")
    assert len(html) < 50_000
