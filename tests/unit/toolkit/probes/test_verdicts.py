"""The conclusions that the simulated engine has no flag to provoke."""

import pytest

from fairgate.toolkit.probes.access import closest_name
from fairgate.toolkit.probes.caching import Hits, judge_reporting, judge_salt
from fairgate.toolkit.probes.scheduling import Fill, judge_slots


@pytest.mark.parametrize(
    ("repeated", "caching", "status", "fix"),
    [
        (Hits(256), None, "ok", ""),
        (Hits(0, 0), False, "warning", "--enable-prefix-caching"),
        (Hits(None), False, "warning", "--enable-prefix-caching"),
        (Hits(0), None, "warning", "--enable-prefix-caching"),
        (Hits(None, 256), None, "failed", "--enable-prompt-tokens-details"),
        (Hits(None), True, "failed", "--enable-prompt-tokens-details"),
        (Hits(None), None, "warning", "--enable-prompt-tokens-details"),
        (Hits(None, 0), True, "unknown", ""),
        (Hits(0), True, "unknown", ""),
    ],
)
def test_no_reporting_is_told_apart_from_no_caching(repeated, caching, status, fix):
    finding = judge_reporting(repeated, caching)
    assert finding.status == status
    assert fix in finding.fix if fix else finding.fix is None


@pytest.mark.parametrize(
    ("repeated", "foreign", "caching", "status"),
    [
        (Hits(256), Hits(None), None, "ok"),
        (Hits(None, 256), Hits(None, 0), True, "ok"),
        (Hits(None, 256), Hits(None), True, "unknown"),
        (Hits(0), Hits(0), True, "unknown"),
        (Hits(0), Hits(256), True, "failed"),
        (Hits(0), Hits(0), False, "skipped"),
        (Hits(256), None, True, "skipped"),
    ],
)
def test_a_salt_passes_only_beside_a_hit(repeated, foreign, caching, status):
    assert judge_salt(repeated, foreign, caching).status == status


@pytest.mark.parametrize(
    ("fill", "status", "words"),
    [
        (Fill(None, 8), "unknown", "stopped at 8"),
        (Fill(None, 9), "warning", "at least 9"),
        (Fill("kv_blocks", 9), "warning", "at least 9"),
        (Fill("kv_blocks", 7), "warning", "ran out at 7"),
    ],
)
def test_slots_that_were_not_all_seen(fill, status, words):
    finding = judge_slots(fill, expected=8)
    assert finding.status == status
    assert words in finding.detail


@pytest.mark.parametrize(
    ("wanted", "names", "guess"),
    [
        ("qwen3-8b", ["Qwen/Qwen3-8B", "Qwen/Qwen3-32B"], "Qwen/Qwen3-8B"),
        ("chat", ["zai-org/GLM-5"], "zai-org/GLM-5"),
        ("chat", ["Qwen/Qwen3-8B", "zai-org/GLM-5"], None),
        ("chat", [], None),
    ],
)
def test_the_closest_served_name_is_suggested(wanted, names, guess):
    assert closest_name(wanted, names) == guess
