import re

from hypothesis import given
from hypothesis import strategies as st

from fairgate.proxy.mcp.catalog import aliases_of, server_of_alias

SERVERS = st.sets(st.text("a_", min_size=1, max_size=4) | st.just("a" * 32), min_size=1, max_size=6)
TOOLS = st.sets(st.text("a_.", min_size=1, max_size=4) | st.text("a_.", min_size=50, max_size=128))


@given(SERVERS, TOOLS)
def test_every_tool_has_one_short_name_that_leads_back_to_it(servers, tools):
    for server in servers:
        table = aliases_of(server, tools, servers)
        assert sorted(table.values()) == sorted(tools)
        for alias in table:
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", alias)
            assert server_of_alias(alias, servers) == server


def test_a_tool_named_like_anothers_alias_gets_its_own_name_only():
    (taken,) = aliases_of("s", ["a.b"], ["s"])
    table = aliases_of("s", ["a.b", taken.removeprefix("s__")], ["s"])
    assert table.pop(taken) == taken.removeprefix("s__")
    assert list(table.values()) == ["a.b"]
