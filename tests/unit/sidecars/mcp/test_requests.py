import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from fairgate.wire.contracts.mcp import Answer, Read, Reading
from fairgate_sidecars.mcp.requests import read

META = "io.modelcontextprotocol/"
VERSIONS = st.sampled_from(["2026-07-28", "2025-11-25", "1"])
METHODS = st.sampled_from(["tools/call", "tools/list", "initialize", "notifications/cancelled"])
KEYS = st.sampled_from(["name", "sampling", "requestId", "cursor", "progressToken", "action"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


def some(**members):
    """An object of which any member may be missing or junk, but mostly is neither."""
    whole = st.fixed_dictionaries(members)
    spoilt = st.tuples(whole, st.sampled_from(list(members)), JUNK)
    return (
        whole
        | spoilt.map(lambda t: t[0] | {t[1]: t[2]})
        | st.fixed_dictionaries({}, optional=members)
    )


ENVELOPE = {META + "protocolVersion": VERSIONS, META + "clientCapabilities": st.just({})}
PARAMS = some(
    name=st.just("t"),
    arguments=st.just({}),
    inputResponses=st.none(),
    requestState=st.none(),
    requestId=st.just(1),
    _meta=some(progressToken=st.just(1), **ENVELOPE),
)


@given(some(jsonrpc=st.just("2.0"), id=st.just(1), method=METHODS, params=PARAMS), VERSIONS)
def test_any_message_reads_as_something_that_the_contract_can_carry(message, version):
    headers = [("mcp-protocol-version", version), ("mcp-method", str(message.get("method")))]
    meaning = read(Read([*headers, ("mcp-name", "t")], json.dumps(message).encode()))
    carried = msgspec.json.decode(msgspec.json.encode(Reading(meaning)), type=Reading).message
    assert type(carried) is type(meaning)
    if isinstance(carried, Answer) and carried.status >= 400:
        assert carried.error.code in (-32700, -32600, -32601, -32602, -32020, -32022)
