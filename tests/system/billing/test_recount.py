"""A Responses stream that ends early has no counts, so the engine is asked for its prompt's."""

import pytest

from tests.support.processes import model_block
from tests.support.wire import RESPONSES, body_for

# Far fewer tokens than a quarter of its bytes.
BODY = body_for(RESPONSES, "remarkable " * 300 + "[tokens=100000]", instructions="Be thorough.")


@pytest.fixture
def site(lab):
    engine = lab.engine()
    limits = 'limits { drain_timeout = "10ms" }'
    return lab.gateway(model_block("m", engine.url) + limits), engine


@pytest.mark.parametrize("ending", ["the client leaves", "the gateway stops"])
def test_a_response_that_is_cut_short_is_billed_the_prompt_that_the_engine_read(site, ending):
    gateway, engine = site
    key = gateway.new_key()
    with gateway.stream(RESPONSES, BODY, key["key"]) as response:
        lines = response.iter_lines()
        assert any("output_text.delta" in line for line in lines)
        if ending == "the gateway stops":
            assert gateway.stop() == 0
            gateway.start()
    assert gateway.spent_by(key)["prompt_tokens"] == engine.state()["prompt_tokens"]


def test_the_estimate_stands_if_the_engine_is_gone(site):
    gateway, engine = site
    key = gateway.new_key()
    with gateway.stream(RESPONSES, BODY, key["key"]) as response:
        lines = response.iter_lines()
        assert any("output_text.delta" in line for line in lines)
        engine.kill()
        assert any("error" in line or "failed" in line for line in lines)
    row = gateway.spent_by(key)
    assert row["estimated"] == 1
    assert row["prompt_tokens"] == pytest.approx(len(BODY["input"]) / 4, rel=0.1)
    gateway.assert_nothing_held()
