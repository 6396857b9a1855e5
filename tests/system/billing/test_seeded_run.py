"""Through every kind of trouble, each tenant's bill follows what the engine did for it.

`-s` shows the figures, and FAIRGATE_TEST_SEED picks another run.
"""

import os

import pytest

from tests.support import vllm
from tests.system.billing.calls import APIS
from tests.system.billing.engines import Real, Simulated
from tests.system.billing.run import Run, Size

SEED = int(os.environ.get("FAIRGATE_TEST_SEED", "1"))
TOLERANCE = 0.02


def check(books):
    print(books)
    assert not books.missed
    finished = [each for each in books.entries if each.call.outcome == "finished"]
    assert {each.call.path for each in finished} == set(APIS)
    failed = [each.call for each in books.entries if each.call.outcome == "failed"]
    assert not [call for call in failed if call.scene not in ("cancel", "restart")]
    salts = books.salts()
    assert len(salts) == len(dict(salts)) == len({salt for _, salt in salts})

    assert not [str(each) for each in books.wrong() if each.call.outcome == "finished"]
    assert not [str(each) for each in finished if each.row["estimated"]]
    assert not [str(each) for each in books.wrong() if not each.owed]
    for tenant, side, _, due, billed in books.lines():
        assert billed == pytest.approx(due, rel=TOLERANCE), f"{tenant}, {side}"


def totals(books):
    """Tokens read and written. As in vLLM's metrics, a prompt counts once it has a first token."""
    answered = [tally for each in books.entries for tally in each.attempts if tally["written"]]
    return [sum(tally[side] for tally in answered) for side in ("read", "written")]


async def test_bills_follow_the_simulated_engine(lab):
    engine = lab.own(Simulated(lab.path("engine.log")))
    size = Size(tokens=90, passages=12, crowd=36, seconds=0.7)
    books = await Run(lab, engine, SEED, size).play()
    check(books)
    assert totals(books)[1] == engine.state()["completion_tokens"]


@pytest.mark.vllm
@pytest.mark.skipif(not vllm.WANTED, reason="needs a real vLLM: run `just test-vllm`")
async def test_bills_follow_a_real_vllm(lab):
    engine = lab.own(Real(lab.path("vllm")))
    size = Size(tokens=36, passages=2, crowd=24, seconds=6)
    books = await Run(lab, engine, SEED, size).play()
    counters = [engine.metric(f"{name}_tokens_total") for name in ("prompt", "generation")]
    print(f"\nread and written: {totals(books)} by vLLM's scheduler, {counters} by its metrics")
    check(books)
    assert totals(books) == pytest.approx(counters, rel=TOLERANCE)
