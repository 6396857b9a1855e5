from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairgate.infra.web.incoming import Networks, forwarded_client

PROXIES = Networks(["192.0.2.0/24", "2001:db8::/64"])


@pytest.mark.parametrize(
    ("peer", "lines", "client"),
    [
        ("198.51.100.1", ["203.0.113.9"], "198.51.100.1"),
        ("192.0.2.1", [], "192.0.2.1"),
        ("192.0.2.1", ["127.0.0.1, 203.0.113.9, 192.0.2.2"], "203.0.113.9"),
        ("192.0.2.1", ["127.0.0.1", "203.0.113.9 ,2001:db8::2"], "203.0.113.9"),
        ("::ffff:192.0.2.1", ["::ffff:203.0.113.9"], "203.0.113.9"),
        ("192.0.2.1", ["203.0.113.9, unknown, 192.0.2.2"], "192.0.2.2"),
        ("192.0.2.1", ["203.0.113.9, fe80::1%eth0"], "192.0.2.1"),
        ("192.0.2.1", ["203.0.113.9" + ",192.0.2.2" * 63], "203.0.113.9"),
        ("192.0.2.1", ["203.0.113.9" + ",192.0.2.2" * 64], "192.0.2.2"),
    ],
)
def test_the_client_is_the_first_untrusted_address_from_the_right(peer, lines, client):
    assert forwarded_client(peer, lines, PROXIES) == client


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_nothing_that_a_client_writes_changes_its_address(forged):
    assert forwarded_client("192.0.2.1", [f"{forged}, 203.0.113.9"], PROXIES) == "203.0.113.9"
    assert ip_address(forwarded_client("192.0.2.1", [forged], PROXIES))
