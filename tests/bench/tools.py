"""What the gateway adds to a tool call, with both of its audit entries.

Direct calls and calls through the gateway take turns, so that both meet the same noise.
"""

import contextlib
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from time import perf_counter

import click

from tests.support.processes import Gateway, write_config
from tests.support.tool_servers import LEGACY, MODERN, Agent, SdkServer, allow, server_block, trail

GOAL_MS = 10
WARM_UP = 50
ARGUMENTS = {"query": "x" * 200}


def connect(url, key, version):
    agent = Agent(url, key, version)
    if version != MODERN:
        client = {"capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
        hello = agent.post("initialize", client | {"protocolVersion": version})
        agent.http.headers["mcp-session-id"] = hello.headers["mcp-session-id"]
        agent.http.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"})
    return agent


def milliseconds(agent, tool):
    began = perf_counter()
    result = agent.result(tool, ARGUMENTS)
    took = 1000 * (perf_counter() - began)
    assert result["structuredContent"] == ARGUMENTS
    return took


def measure(server, gateway, name, version, calls):
    """The medians of the direct time and of what is added, and what is added at the 99th."""
    direct = connect(server.url.removesuffix("/mcp"), "unused", version)
    through = connect(gateway.url, gateway.key(), version)

    def turns(count):
        return [(milliseconds(direct, "echo"), milliseconds(through, name)) for _ in range(count)]

    turns(WARM_UP)
    first = trail(gateway)[-1]["seq"]
    alone, governed = zip(*turns(calls), strict=True)
    assert trail(gateway)[-1]["seq"] - first >= 2 * calls, "audit entries are missing"
    tails = [quantiles(times, n=100)[98] for times in (alone, governed)]
    return median(alone), median(governed) - median(alone), tails[1] - tails[0]


@click.command(help=__doc__)
@click.option("--calls", type=click.IntRange(100), default=2000, show_default=True)
def main(calls):
    versions, missed = {"new": MODERN, "old": LEGACY}, False
    with TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        server = SdkServer(Path(folder, "server.log"))
        stack.callback(server.stop)
        blocks = "".join(server_block(name, server.url, each) for name, each in versions.items())
        gateway = Gateway(write_config(Path(folder, "gateway"), blocks))
        stack.callback(gateway.stop)
        allow(gateway, "a1", "*")
        click.echo(
            "| Client and server | Direct, median | Added, median | Added, 99th percentile |"
        )
        for name, version in versions.items():
            figures = measure(server, gateway, f"{name}.echo", version, calls)
            click.echo(f"| {version} | " + " | ".join(f"{each:.1f} ms" for each in figures) + " |")
            missed |= figures[1] > GOAL_MS
    if missed:
        raise click.ClickException(f"more than {GOAL_MS} ms were added at the median")


if __name__ == "__main__":
    main()
