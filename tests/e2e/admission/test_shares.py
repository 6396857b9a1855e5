"""Two organisations that both want the whole pool, measured in the engine's own steps."""

from collections import Counter

import pytest

from tests.support.load import closed_loop
from tests.support.processes import model_block
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for

SHARE_OF_B = 0.1875


def running_fraction_of_b(lab, policy, pool):
    engine = lab.engine("--slots=16", "--step-seconds=0.004", f"--policy={policy}")
    gateway = lab.gateway(model_block("m", engine.url), pool=pool)
    gateway.post(CHAT, body_for(CHAT), gateway.key("b1"))
    salt_of_b = engine.last_request()["body"]["cache_salt"]

    def steps_after(answers, statuses):
        until(lambda: len(statuses) >= answers, "enough answers", seconds=90)
        return Counter(engine.state()["running_steps_by_salt"])

    with closed_loop(gateway, {"a1": 32, "b1": 32}) as statuses:
        start = steps_after(100, statuses)
        steps = steps_after(600, statuses) - start
    assert set(statuses) == {200}
    gateway.assert_nothing_held()
    print(f"{policy}, {pool!r}: b ran {steps[salt_of_b] / steps.total():.1%}")
    return steps[salt_of_b] / steps.total()


QUEUE, NO_QUEUE = "capacity = 16", "capacity = 16\novercommit = 100"


@pytest.mark.parametrize("policy", ["priority", "fcfs"])
def test_the_shares_hold(lab, policy):
    assert running_fraction_of_b(lab, policy, QUEUE) == pytest.approx(SHARE_OF_B, abs=0.03)


def test_with_neither_priorities_nor_a_queue_they_do_not(lab):
    assert running_fraction_of_b(lab, "fcfs", NO_QUEUE) > 0.4
