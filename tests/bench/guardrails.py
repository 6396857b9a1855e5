"""What `hide_secrets` and `pii` add to a request, through a real gateway and sidecar.

Guarded and unguarded requests take turns on one gateway, and the medians are compared. Both stages
run, so each guarded request also has its answer checked.
"""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import click

from tests.support.processes import Gateway, bearer, model_block, write_config
from tests.support.scripted import ScriptedUpstream
from tests.support.wire import CHAT
from tests.unit.proxy.guard.agents import SOURCE
from tests.unit.proxy.guard.rig import EMAIL, PHONE, TOKEN

GUARDRAILS = """
guardrail "secrets" {
  type = "hide_secrets"
  orgs = ["a"]
}
guardrail "pii" {
  type = "pii"
  orgs = ["a"]
}
"""
PROSE = "The committee read the report, and asked for two changes before the spring meeting. "
FINDINGS = f"Write to {EMAIL}, or call {PHONE}, and use the key {TOKEN} for it. "
# Seconds of work for the phone recogniser, and new to the cache each time.
SLOW = " 0123 4567" * 100_000
PROMPT_MS, TURN_MS, STALL_MS = 5, 10, 100
NUMBERS = itertools.count()


def short_prompt():
    text = f"Item {next(NUMBERS)}. {FINDINGS}{PROSE * 20}"
    return [{"role": "user", "content": text[:1024]}]


def turn():
    """A tool call and its result, 2 KB in all."""
    call = {"name": "edit", "arguments": json.dumps({"step": next(NUMBERS), "code": SOURCE * 6})}
    name = f"call_{next(NUMBERS)}"
    return [
        {"role": "assistant", "tool_calls": [{"id": name, "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": name, "content": f"{name}: {FINDINGS}{PROSE * 14}"},
    ]


class Client:
    def __init__(self, gateway, team):
        self._connection = HTTPConnection("127.0.0.1", gateway.port)
        self._headers = bearer(gateway.key(team))

    def milliseconds(self, messages, statuses=(200,)):
        body = json.dumps({"model": "m", "messages": messages}).encode()
        started = time.perf_counter()
        self._connection.request("POST", CHAT, body, self._headers)
        response = self._connection.getresponse()
        answer = response.read()
        if response.status not in statuses:
            raise click.ClickException(f"a request got {response.status}: {answer.decode()}")
        return (time.perf_counter() - started) * 1000


def added(gateway, upstream, make, rounds):
    guarded, plain, pairs = Client(gateway, "a1"), Client(gateway, "b1"), []
    for _ in range(5 + rounds):
        messages = make()
        pairs.append((guarded.milliseconds(messages), plain.milliseconds(messages)))
        masked, unmasked = (seen.body for seen in upstream.seen)
        if any(
            each.encode() in masked or each.encode() not in unmasked
            for each in (EMAIL, PHONE, TOKEN)
        ):
            raise click.ClickException("the guardrails did not do their work")
        upstream.seen.clear()
    return median(pair[0] for pair in pairs[5:]) - median(pair[1] for pair in pairs[5:])


def beside_a_slow_request(gateway, seconds):
    """The 99th percentile of another team's requests, and the median of the slow ones."""
    stop, slow, quick = threading.Event(), Client(gateway, "a2"), Client(gateway, "a1")

    def hog():
        took = []
        while not stop.is_set():
            messages = [{"role": "user", "content": f"{next(NUMBERS)}{SLOW}"}]
            took.append(slow.milliseconds(messages, (200, 503)))
        return took

    with ThreadPoolExecutor(1) as threads:
        hogging, until, took = threads.submit(hog), time.monotonic() + seconds, []
        try:
            while time.monotonic() < until:
                took.append(quick.milliseconds(short_prompt()))
        finally:
            stop.set()
    return quantiles(took, n=100)[-1], median(hogging.result())


@click.command(help=__doc__)
@click.option("--rounds", default=300, show_default=True, help="Requests for each median.")
def main(rounds):
    with TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        upstream = stack.enter_context(contextlib.closing(ScriptedUpstream()))
        gateway = Gateway(write_config(Path(folder), model_block("m", upstream.url) + GUARDRAILS))
        stack.callback(gateway.stop)
        history = short_prompt()
        while len(json.dumps(history)) < 200_000:
            history += turn()
        prompt = added(gateway, upstream, short_prompt, rounds)
        next_turn = added(gateway, upstream, lambda: history + turn(), rounds)
        tail, slow = beside_a_slow_request(gateway, 8)
    rows = [
        ("added to an uncached 1 KB prompt", prompt, PROMPT_MS),
        ("added to the next turn of 200 KB", next_turn, TURN_MS),
        (f"p99 beside a request of {slow:.0f} ms", tail, min(STALL_MS, slow / 4)),
    ]
    for name, value, target in rows:
        verdict = "met" if value < target else "MISSED"
        click.echo(f"{name:<36}{value:7.2f} ms   target {target:.0f} ms: {verdict}")
    raise SystemExit(any(value >= target for _, value, target in rows))


if __name__ == "__main__":
    main()
