"""The same request costs the same through each client API, streamed or not."""

import contextlib
from decimal import Decimal

import pytest

from tests.e2e.proxy.providers.site import PRICES, allow, provider_block
from tests.support.processes import ENGINE_KEY
from tests.support.providers import FAKES
from tests.support.wire import COMPLETIONS
from tests.system.billing.calls import APIS, request_body

QUESTION = " ".join(f"word{number}" for number in range(70))
# What the engine's chat template makes of it, for the API that has no template.
RENDERED = f"<user> {QUESTION}\n<assistant>"
PROMPT, OUTPUT, WHOLE_BLOCKS = 72, 20, 64
NO_WRITE_PRICE = PRICES.partition("cache_write")[0]


@pytest.fixture(scope="module")
def gateway(module_lab):
    """With a prefix cache for each key, a new key finds nothing in it."""
    with contextlib.ExitStack() as stack:
        models = {
            kind: provider_block(kind, stack.enter_context(fake(ENGINE_KEY)))
            for kind, fake in FAKES.items()
        }
        engine = module_lab.engine("--model=m")
        models["vllm"] = provider_block("vllm", engine, kind="vllm", prices=NO_WRITE_PRICE)
        models["dear-writes"] = provider_block("dear-writes", engine, kind="vllm")
        gateway = module_lab.gateway('cache_isolation = "key"\n' + "".join(models.values()))
        allow(gateway, "a1", *models)
        yield gateway
        gateway.assert_nothing_held()


def bills(gateway, model, paths, times=1):
    """What a new key is billed for asking so many times, by API and by whether it streams."""
    found = {}
    for path in paths:
        for stream in (False, True):
            key, text = gateway.new_key(), RENDERED if path == COMPLETIONS else QUESTION
            for _ in range(times):
                answer = gateway.post(
                    path, request_body(path, text, model, OUTPUT, stream), key["key"]
                )
                assert answer.status_code == 200, answer.text
            row = gateway.spent_by(key, times)
            counts = (row[f"{kind}_tokens"] for kind in ("prompt", "completion", "cached"))
            found[path, stream] = (*counts, Decimal(str(row["usd"])), row["estimated"])
    return found


def bill(prompt, output, cached, written):
    price = {line.split("_per")[0]: Decimal(line.split()[-1]) for line in PRICES.splitlines()}
    cost = (prompt - cached - written) * price["input"] + output * price["output"]
    cost += cached * price["cached"] + written * price["cache_write"]
    return prompt, output, cached, cost / 10**6, 0


@pytest.mark.parametrize("times", [1, 2], ids=["new prompt", "then cached"])
def test_a_request_to_the_engine_costs_the_same_through_each_api(gateway, times):
    found = bills(gateway, "vllm", APIS, times)
    due = bill(PROMPT * times, OUTPUT * times, WHOLE_BLOCKS * (times - 1), 0)
    assert found == dict.fromkeys(found, due)


def test_cache_writes_cost_the_same_through_each_api_on_which_vllm_reports_them(gateway):
    found = bills(gateway, "dear-writes", [path for path in APIS if path != COMPLETIONS])
    assert found == dict.fromkeys(found, bill(PROMPT, OUTPUT, 0, WHOLE_BLOCKS))


@pytest.mark.parametrize("kind", FAKES)
def test_a_request_to_a_provider_costs_the_same_through_each_api(gateway, kind):
    paths = [path for path in APIS if path != COMPLETIONS or kind == "openai"]
    found, usage = bills(gateway, kind, paths), FAKES[kind].usage
    due = bill(usage.prompt, usage.completion, usage.cached, usage.cache_write)
    assert found == dict.fromkeys(found, due)
