"""Finding a limit in readings, and searching for it in waves."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from fairgate.toolkit.probes.calibration import Capacity, Wave, search
from fairgate.toolkit.probes.load import LimitFinder, LoadReading


def reading(step, running=4, waiting=2, **others):
    usual = {"kv_usage": 0.1, "preemptions": 0, "stalled": False}
    usual |= {"open": running + waiting, "started": running}
    return LoadReading(step=step, running=running, waiting=waiting, **usual | others)


def limit_after(*readings):
    finder = LimitFinder()
    return [finder.feed(each) for each in readings][-1]


def test_a_wait_that_lasts_is_for_slots_or_for_blocks():
    assert limit_after(reading(0), reading(8)) == "slots"
    assert limit_after(reading(0, kv_usage=0.85), reading(8, kv_usage=0.85)) == "kv_blocks"
    assert limit_after(reading(0, preemptions=1)) == "kv_blocks"


def test_a_preemption_shows_before_the_engine_counts_it():
    assert reading(0, started=5, stalled=True).preempted
    assert not reading(0, started=5).preempted  # the gauge is behind
    assert not reading(0, stalled=True).preempted  # a socket is behind
    assert not reading(0, started=5, stalled=True, open=7).preempted  # one has just ended


def test_a_wait_that_may_pass_is_no_limit():
    assert limit_after(*[reading(3)] * 1000) is None  # the engine has not moved
    assert limit_after(reading(0, started=3), reading(500, started=3)) is None  # a long prompt
    assert limit_after(reading(0), reading(8, running=5, waiting=1)) is None
    assert limit_after(reading(0, open=9), reading(8, open=9)) is None  # some are on their way


def outcome_of(size, *readings):
    wave = Wave(size)
    for each in readings:
        wave.feed(each)
    return wave.outcome()


def test_blocks_that_run_out_late_outweigh_slots():
    late = reading(90, running=3, waiting=3, kv_usage=0.9, preemptions=1, started=4)
    assert outcome_of(6, reading(0), reading(8)) == Capacity(4, "slots")
    assert outcome_of(6, reading(0), reading(8), late) == Capacity(3, "kv_blocks")


def test_a_wave_that_ends_before_all_its_prompts_are_read():
    assert outcome_of(6, reading(0, started=3), reading(50, started=3)) == Capacity(4, "prefill")


@given(st.integers(1, 300), st.integers(1, 300), st.integers(4, 400), st.integers(0, 5))
def test_the_search_ends_on_the_tightest_limit_and_keeps_its_bound(slots, fitting, most, error):
    async def run_wave(size):
        assert 0 < size <= most
        if min(size, slots) > fitting:
            return Capacity(min(fitting + error, size - 1), "kv_blocks")
        return Capacity(min(size, slots), "slots" if size > slots else "none")

    found = asyncio.run(search(run_wave, most))
    assert found.requests == min(slots, fitting, most)
    assert {"slots": slots, "kv_blocks": fitting, "none": most}[found.limit] == found.requests
