"""Starts the demo's engine and gateway in a temporary folder, and prints how to use them."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import httpx

from fairgate.admin.console import sign_in_link
from fairgate.admin.console.snippets import all_clients
from fairgate.infra.config import schema
from fairgate.infra.config.schema.services import Log
from fairgate.infra.config.secrets import made_secret, read_secret
from fairgate.infra.telemetry.logs import configure_logging
from fairgate.infra.web.process import run_until_signalled
from fairgate.proxy.site import Isolation
from fairgate.server.gateway import Gateway, run_gateway
from fairgate.server.live import read_secrets
from fairgate.tenancy.authenticator import Caller
from fairgate.toolkit.demo.traffic import CAPACITY, MODEL, Institution, play_traffic
from fairgate.wire.admin.keys import NewKey

ORGS = (
    schema.Org(name="university", share=Decimal("0.8125"), team=(schema.Team(name="nlp-lab"),)),
    schema.Org(name="institute", share=Decimal("0.1875"), team=(schema.Team(name="chem-lab"),)),
)


def run_demo(listen: schema.Address | None, seconds: float | None, traffic: bool) -> None:
    """Runs until a signal comes, or for `seconds`."""

    async def main(stop: asyncio.Event) -> None:
        async with run_gateway(config) as gateway:
            institutions = await _issue_keys(config, gateway)
            async with asyncio.TaskGroup() as group:
                work = (
                    play_traffic(gateway.url, engine_url, institutions) if traffic else stop.wait()
                )
                task = group.create_task(work)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), seconds)
                task.cancel()

    configure_logging(Log(level="warning"))
    with TemporaryDirectory(prefix="fairgate-demo-") as folder, _engine() as engine_url:
        config = _configure(Path(folder), engine_url, listen or _usual_address())
        run_until_signalled(main)


@contextmanager
def _engine() -> Iterator[str]:
    command = [sys.executable, "-m", "fairgate", "engine", "--port=0", "--exit-with-stdin"]
    command += [f"--model={MODEL}", f"--slots={CAPACITY}", "--reclaim"]
    # A session of its own keeps Ctrl-C from it, so that it outlives the gateway's drain.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        line = process.stdout.readline() if process.stdout else ""
        if not line:
            raise click.ClickException("The simulated engine did not start.")
        try:
            yield line.split()[-1]
        finally:
            process.terminate()


def _usual_address() -> schema.Address:
    try:
        socket.create_server(("127.0.0.1", 8080)).close()
    except OSError:
        return schema.Address("127.0.0.1", 0)
    return schema.Address("127.0.0.1", 8080)


def _configure(folder: Path, engine_url: str, listen: schema.Address) -> schema.Config:
    model = schema.Model(
        name=MODEL,
        pool="gpus",
        cost=schema.Cost(input_per_mtok=Decimal("0.02"), output_per_mtok=Decimal("0.2")),
        upstream=(schema.Upstream(name="simulated-engine", base_url=schema.BaseUrl(engine_url)),),
    )
    return schema.Config(
        listen=listen,
        state_dir=folder,
        master_key_file=made_secret(folder / "master.key"),
        cache_salt_key_file=made_secret(folder / "cache-salt.key"),
        limits=schema.Limits(drain_timeout=schema.Seconds(2)),
        org=ORGS,
        pool=(schema.Pool(name="gpus", capacity=CAPACITY),),
        model=(model,),
    )


async def _issue_keys(config: schema.Config, gateway: Gateway) -> list[Institution]:
    """Creates a key for each institution, and prints the keys and example commands."""
    click.secho(f"Fairgate is listening on {gateway.url}", bold=True)
    click.echo("The gateway is real. Its engine is SIMULATED: it schedules as vLLM does,")
    click.echo(f"with {CAPACITY} slots, but runs no model. Ctrl-C stops both and keeps nothing.\n")
    institutions = []
    isolation = Isolation(config.cache_isolation, read_secrets(config).salt_key)
    for org in config.org:
        key, secret = await gateway.keys.create("demo", NewKey(org.team[0].name, "demo"))
        salt = isolation.scope(Caller(key.id, key.org, key.team)).salt
        institutions.append(Institution(org.name, org.share, secret, salt))
        click.echo(f"{org.name:<11}{org.share:.2%}  {secret}")
    master = read_secret(config.master_key_file)
    click.echo(f"{'master key':<19}{master}\n")
    click.echo(all_clients(gateway.url, institutions[0].key, MODEL))
    click.echo("\n# Who used what")
    spend = f"{gateway.url}/admin/spend?format=csv"
    click.echo(f"curl '{spend}' -H 'Authorization: Bearer {master}'\n")
    click.echo("# The console, in a browser. This link works once, within 5 minutes")
    click.echo(await _console_link(gateway.url, master))
    click.echo(f"# For another: FAIRGATE_TOKEN={master} fairgate console --url {gateway.url}\n")
    return institutions


async def _console_link(url: str, master: str) -> str:
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        headers = {"authorization": f"Bearer {master}"}
        answer = await http.post(f"{url}/admin/tickets", headers=headers)
    return sign_in_link(url, answer.raise_for_status().json()["ticket"])
