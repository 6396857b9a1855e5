"""The simulated engine as a process: queueing, aborts, the cache and its life cycle."""

import asyncio
import signal
import socket
import subprocess
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.support.sim_engine import COMMAND, running_engine

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES, EMBEDDINGS = "/v1/messages", "/v1/responses", "/v1/embeddings"
TEXT_ROUTES = [CHAT, COMPLETIONS, MESSAGES, RESPONSES]
ENDLESS = "[tokens=200000]"
FAST = ["--step-seconds", "0.001"]


def body(path, text="Hello", **fields):
    turns = {"messages": [{"role": "user", "content": text}], "max_tokens": 200_000}
    forms = {CHAT: turns, MESSAGES: turns, COMPLETIONS: {"prompt": text, "max_tokens": None}}
    return {"model": "sim", **forms.get(path, {"input": text}), **fields}


class Client(httpx.AsyncClient):
    def __init__(self, engine):
        super().__init__(base_url=engine.url, trust_env=False, timeout=30)

    async def state(self, condition=lambda state: True):
        async with asyncio.timeout(30):
            while not condition(state := (await self.get("/sim/state")).json()):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        return state

    async def metric(self, name):
        lines = (await self.get("/metrics")).text.splitlines()
        return float(next(line for line in lines if line.startswith(f"vllm:{name}{{")).split()[-1])

    async def begin(self, name, path=CHAT, text="Hello", header=None, **fields):
        """Send a request, and return its task once the engine has it."""
        headers = {"x-request-id": name} | ({"x-vllm-priority": header} if header else {})
        task = asyncio.create_task(
            self.post(path, json=body(path, text, **fields), headers=headers)
        )
        await self.state(lambda s: task.done() or name in ids(s["running"] + s["waiting"]))
        return task

    @asynccontextmanager
    async def holding_the_slot(self, header=None):
        task = await self.begin("holder", text=ENDLESS, header=header)
        await self.state(lambda state: state["running"])
        try:
            yield
        finally:
            await hang_up(task)


def ids(sequences):
    return [sequence["id"] for sequence in sequences]


async def hang_up(task):
    task.cancel()
    await asyncio.wait([task])


@pytest.fixture(scope="module")
def engine():
    with running_engine("--slots", "1", "--record", *FAST) as started:
        yield started


@pytest.fixture(scope="module")
def odd_engine():
    flags = ["--reclaim", "--ignore-salt", "--max-queued", "2", "--keep-alive-seconds", "0.5"]
    with running_engine("--slots", "1", *flags, *FAST) as started:
        yield started


@pytest.fixture
async def client(engine):
    async with Client(engine) as connected:
        yield connected
        await connected.state(lambda state: not state["running"] and not state["waiting"])


@pytest.fixture
async def odd_client(odd_engine):
    async with Client(odd_engine) as connected:
        connected.headers["connection"] = "close"  # its idle connections do not last
        yield connected
        await connected.state(lambda state: not state["running"] and not state["waiting"])


async def test_each_route_reads_its_priority_where_vllm_does(client):
    asked = {
        "header wins upward": (CHAT, "7", 1, 7),
        "header wins downward": (COMPLETIONS, "-1", 50, -1),
        "responses header": (RESPONSES, "3", 9, 3),
        "responses body": (RESPONSES, None, 9, 9),
        "header is no number": (CHAT, "soon", 3, 3),
        "messages header": (MESSAGES, "4", 1, 4),
        "messages ignores the body": (MESSAGES, None, 8, 0),
        "embeddings ignores the header": (EMBEDDINGS, "1", 6, 6),
    }
    async with client.holding_the_slot("100"):
        before = await client.state()
        tasks = [
            await client.begin(name, path, header=header, priority=in_body)
            for name, (path, header, in_body, _) in asked.items()
        ]
        state = await client.state()
    expected = sorted(((name, case[-1]) for name, case in asked.items()), key=lambda pair: pair[1])
    assert [(each["id"], each["priority"]) for each in state["waiting"]] == expected
    assert (ids(state["running"]), state["preemptions"]) == (["holder"], before["preemptions"])
    assert {answer.status_code for answer in await asyncio.gather(*tasks)} == {200}


async def test_choices_and_prompts_each_take_a_place(client):
    async with client.holding_the_slot():
        task = await client.begin("many", COMPLETIONS, ["a", "b c", "d e f"], n=4, max_tokens=2)
        assert ids((await client.state())["waiting"]) == ["many"] * 12
        assert await client.metric("num_requests_waiting") == 12
        assert await client.metric("num_requests_running") == 1
    usage = (await task).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (6, 24)


@pytest.mark.parametrize("path", TEXT_ROUTES)
async def test_a_queued_stream_gets_its_headers_and_leaves_with_its_client(client, path):
    async with client.holding_the_slot():
        async with client.stream("POST", path, json=body(path, stream=True)) as answer:
            assert answer.status_code == 200
            assert len((await client.state())["waiting"]) == 1
            if path == RESPONSES:
                assert await anext(answer.aiter_lines()) == "event: response.created"
        state = await client.state(lambda state: not state["waiting"])
        assert ids(state["running"]) == ["holder"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", TEXT_ROUTES)
async def test_a_client_that_leaves_aborts_its_sequence(client, path, stream):
    before = await client.state()
    task = await client.begin("leaver", path, ENDLESS, stream=stream)
    await client.state(lambda state: state["running"] and state["running"][0]["generated"])
    await hang_up(task)
    after = await client.state(lambda state: not state["running"])
    assert (after["aborted"], after["finished"]) == (before["aborted"] + 1, before["finished"])
    assert await client.metric("kv_cache_usage_perc") == 0


async def test_totals_match_the_usage(client):
    before = await client.state()
    answer = await client.post(CHAT, json=body(CHAT, "[tokens=9]", n=2, cache_salt="totals"))
    after = await client.state()
    for key in ("prompt_tokens", "completion_tokens"):
        assert after[key] - before[key] == answer.json()["usage"][key]
    assert after["running_steps_by_salt"]["totals"] == 18
    assert await client.metric("generation_tokens_total") == after["completion_tokens"]


async def cached_tokens(client, salt, path=CHAT):
    answer = await client.post(path, json=body(path, "word " * 70, cache_salt=salt))
    usage = answer.json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


async def test_a_salt_shares_its_cache_across_routes_and_with_nobody_else(client):
    hits_before = await client.metric("prefix_cache_hits_total")
    assert [await cached_tokens(client, salt) for salt in ("A", "B", None)] == [0, 0, 0]
    for path in (CHAT, MESSAGES, RESPONSES):
        assert await cached_tokens(client, "A", path) == 64
    assert await client.metric("prefix_cache_hits_total") == hits_before + 3 * 64


async def test_an_engine_can_be_made_to_ignore_salts(odd_client):
    assert [await cached_tokens(odd_client, salt) for salt in "AB"] == [0, 64]


async def test_with_reclaim_an_owner_is_served_while_the_borrower_pauses(odd_client):
    async with odd_client.holding_the_slot("10"):
        before = await odd_client.state()
        assert (await odd_client.post(CHAT, json=body(CHAT))).status_code == 200
        so_far = before["running"][0]["generated"]
        await odd_client.state(lambda s: s["running"] and s["running"][0]["generated"] > so_far)
        assert await odd_client.metric("num_preemptions_total") == before["preemptions"] + 1


async def test_a_full_queue_refuses_even_an_owner(odd_client):
    async with odd_client.holding_the_slot("10"):
        waiter = await odd_client.begin("waiter", header="10")
        assert (await odd_client.post(CHAT, json=body(CHAT, priority=0))).status_code == 503
        assert (await odd_client.get("/health")).status_code == 200
    assert (await waiter).status_code == 200


async def test_an_idle_connection_is_closed_but_a_silent_request_is_not(odd_engine, odd_client):
    async with odd_client.holding_the_slot():
        waiter = await odd_client.begin("waiter")
        address = httpx.URL(odd_engine.url)
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(b"GET /health HTTP/1.1\r\nHost: sim\r\n\r\n")
        until_closed = await asyncio.wait_for(reader.read(), 30)
        writer.close()
    assert b"connection: keep-alive" in until_closed
    assert (await waiter).status_code == 200


async def test_a_new_connection_is_never_taken_for_an_idle_one(engine):
    address = httpx.URL(engine.url)

    async def visit():
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(b"GET /health HTTP/1.1\r\nHost: sim\r\nConnection: close\r\n\r\n")
        answer = await reader.read()
        writer.close()
        return answer[:12]

    for _ in range(50):
        assert set(await asyncio.gather(*(visit() for _ in range(40)))) == {b"HTTP/1.1 200"}


async def test_requests_are_recorded_only_on_demand(client, odd_client):
    sent = body(EMBEDDINGS, unknown_field=[1])
    await client.post(EMBEDDINGS, json=sent, headers={"X-Probe": "1"})
    last = (await client.get("/sim/requests")).json()[-1]
    assert (last["path"], last["headers"]["x-probe"], last["body"]) == (EMBEDDINGS, "1", sent)
    assert (await odd_client.get("/sim/requests")).status_code == 404


@pytest.mark.parametrize("path", [*TEXT_ROUTES, EMBEDDINGS])
async def test_a_malformed_body_is_a_400(client, path):
    for content in (b"", b"{", b"[]", b"{}", b'{"a": "\xff"}', b'{"a":' + b"[" * 100_000):
        assert (await client.post(path, content=content)).status_code == 400


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"cache_salt": "a/b"}, "cache_salt"),
        (CHAT, {"cache_salt": ""}, "cache_salt"),
        (CHAT, {"n": 0}, "body.n"),
        (CHAT, {"n": 10**9}, "n"),
        (CHAT, {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": []}}, "tool_choice"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [{}]}, "prompt"),
        (EMBEDDINGS, {"input": [None]}, "input"),
    ],
)
async def test_a_refusal_names_the_field(client, path, fields, param):
    answer = await client.post(path, json=body(path, **fields))
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)


async def test_a_small_kv_cache_shortens_the_context_and_forces_preemption():
    with running_engine("--kv-blocks", "6", *FAST) as small:
        async with Client(small) as client:
            assert (await client.get("/v1/models")).json()["data"][0]["max_model_len"] == 96
            asked = body(CHAT, max_tokens=None, ignore_eos=True, n=3)
            answer = (await client.post(CHAT, json=asked)).json()
            assert (await client.state())["preemptions"] > 0
    assert answer["usage"]["completion_tokens"] == 3 * (96 - answer["usage"]["prompt_tokens"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_stops_it_in_the_middle_of_a_stream(number):
    with running_engine() as doomed:
        async with Client(doomed) as client:
            task = await client.begin("stream", text=ENDLESS, stream=True)
            doomed.process.send_signal(number)
            with pytest.raises(httpx.TransportError):
                await task
        assert doomed.process.wait(30) == 0


def test_a_port_in_use_is_reported_without_a_traceback():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--port", str(taken.getsockname()[1])]
        result = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stdout) == (2, "")
    assert "in use" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
