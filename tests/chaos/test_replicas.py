"""Replicas and Valkey, killed and restarted under load."""

import time

import pytest

from tests.chaos.tools import Balancer
from tests.e2e.replicas.cluster import by_role, wait_until_whole
from tests.support.site import more_answers
from tests.support.waiting import until


@pytest.mark.parametrize("role", [0, 1], ids=["the lease holder", "another"])
def test_a_replica_killed(stage, role):
    site = stage()
    with site.trial() as outcome:
        more_answers(outcome, 100)
        victim = by_role(site.replicas)[role]
        site.kill(outcome, victim)
        wait_until_whole([each for each in site.replicas if each is not victim])
        more_answers(outcome, 100)
    assert len(outcome.cut_off) == 3  # its own clients


def test_valkey_restarted_stopped_and_hung(stage, valkey):
    site = stage()

    def goes_on_alone():
        until(lambda: all(each.metric("valkey_away") for each in site.replicas), "the fallback")
        more_answers(outcome)

    with site.trial() as outcome:
        more_answers(outcome)
        valkey.restart()
        until(lambda: all(each.metric("valkey_gaps_total") for each in site.replicas))
        for fault, mend in [(valkey.stop, valkey.start), (valkey.pause, valkey.resume)]:
            wait_until_whole(site.replicas)
            more_answers(outcome)
            fault()
            try:
                goes_on_alone()
            finally:
                mend()
        wait_until_whole(site.replicas)
        more_answers(outcome)


@pytest.mark.parametrize("drain_delay", ["2s", None], ids=["with drain_delay", "the control"])
def test_a_rolling_restart_behind_a_balancer(lab, stage, drain_delay):
    """Without `drain_delay` the balancer learns too late, which shows that nothing retries."""
    site = stage(f'limits {{ drain_delay = "{drain_delay}" }}' if drain_delay else "")
    balancer = lab.own(Balancer(lab.path("balancer"), site.replicas))
    balancer.wait_until_ready()
    with site.under_load(doors=[balancer]) as outcome:
        for replica in site.replicas:
            more_answers(outcome)
            settings = replica.config.read_text()
            replica.config.write_text(settings.replace(":0", f":{replica.port}", 1))
            assert replica.stop() == 0
            assert "Traceback" not in replica.output()
            if outcome.cut_off and not drain_delay:
                replica.start()
                break
            replica.start()
            until(lambda r=replica: r.metric("requests_total"), "the balancer to use it again")
        time.sleep(1)
    print(f"\nserved {outcome.served.requests}, failed {len(outcome.cut_off + outcome.refused)}")
    assert bool(outcome.faults()) == (not drain_delay), (outcome.faults(), outcome.cut_off)
    assert outcome.reported == outcome.served
    site.assert_at_rest()
