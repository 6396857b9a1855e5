"""Replicas and Valkey, killed and restarted under load."""

import pytest

from tests.e2e.admission.replicas.cluster import by_role, wait_until_whole
from tests.support.site import more_answers
from tests.support.waiting import until
from tests.system.chaos.stage import LIMITS
from tests.system.chaos.tools import Balancer


@pytest.mark.parametrize("role", [0, 1], ids=["the lease holder", "another"])
def test_a_replica_killed(site, role):
    with site.trial() as outcome:
        more_answers(outcome, 100)
        victim = by_role(site.replicas)[role]
        site.kill(outcome, victim)
        wait_until_whole([each for each in site.replicas if each is not victim])
        more_answers(outcome, 100)
    assert len(outcome.cut_off) == 3  # its own clients


def test_valkey_restarted_stopped_and_hung(site, valkey):
    def goes_on_alone():
        until(lambda: all(each.metric("valkey_away") for each in site.replicas), "the fallback")
        more_answers(outcome)

    with site.trial() as outcome:
        more_answers(outcome)
        gaps = {each: each.metric("valkey_gaps_total") for each in site.replicas}
        valkey.restart()
        until(lambda: all(each.metric("valkey_gaps_total") > gaps[each] for each in gaps))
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


def wait_until_used(replica, outcome):
    enough = replica.metric("requests_total") + 10
    until(lambda: outcome.cut_off or replica.metric("requests_total") > enough, "its use")


def restart_behind_a_balancer(lab, site, replicas):
    balancer = lab.own(Balancer(lab.path("balancer"), site.replicas))
    balancer.wait_until_ready()
    with site.under_load(doors=[balancer]) as outcome:
        for replica in replicas:
            if outcome.cut_off:
                break
            wait_until_used(replica, outcome)
            settings = replica.config.read_text()
            replica.config.write_text(settings.replace(':0"', f':{replica.port}"', 1))
            assert replica.stop() == 0
            assert "Traceback" not in replica.output()
            replica.start()
            wait_until_used(replica, outcome)
    print(f"\nserved {outcome.served.requests}, failed {len(outcome.cut_off + outcome.refused)}")
    assert outcome.reported == outcome.served
    site.assert_at_rest()
    return outcome


def test_a_rolling_restart_fails_no_request(lab, site):
    outcome = restart_behind_a_balancer(lab, site, by_role(site.replicas))
    assert outcome.faults() == [], outcome.cut_off


def test_the_control_without_drain_delay_fails_some(lab, site):
    """So it is not the balancer or the clients that hide a failure."""
    with site.edited(LIMITS, "limits {}"):
        # A check may fall just at the right moment, but not every time.
        failed = len(restart_behind_a_balancer(lab, site, site.replicas * 2).cut_off)
    assert failed
