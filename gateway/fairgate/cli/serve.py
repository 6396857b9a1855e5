"""`fairgate serve`: run the gateway, from a configuration file or from a few flags."""

import gc
from pathlib import Path

import click

from fairgate.cli.configuration import DEFAULT_STATE_DIR, found_config, load_or_exit
from fairgate.cli.options import ADDRESS, BASE_URL, SECRET_REF
from fairgate.infra.config.schema import Address, BaseUrl, Config, SecretRef


@click.command()
@click.option("-c", "--config", "path", type=Path, metavar="FILE", help="A configuration file.")
@click.option(
    "--upstream",
    "urls",
    type=BASE_URL,
    multiple=True,
    help="Serve this engine's models with no configuration file. Can be repeated.",
)
@click.option(
    "--upstream-key-file",
    "key",
    type=SECRET_REF,
    help="Where the engine's API key is: a file, or env:NAME.",
)
@click.option(
    "--capacity",
    type=click.IntRange(1, 65_536),
    help="Sequences that each --upstream sustains at once.  [default: 256]",
)
@click.option("--listen", type=ADDRESS, help="Where to listen.  [default: 127.0.0.1:8080]")
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the database, the journal and made secrets are kept.  [default: .fairgate]",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 64),
    default=1,
    show_default=True,
    help="Processes that share the port. More than one need a valkey block.",
)
def serve(
    path: Path | None,
    urls: tuple[BaseUrl, ...],
    key: SecretRef | None,
    capacity: int | None,
    listen: Address | None,
    state_dir: Path | None,
    workers: int,
) -> None:
    """Run the gateway.

    With neither -c nor --upstream it uses ./gateway.hcl, or else a vLLM (port 8000) or an Ollama
    (port 11434) on this machine. SIGHUP reloads.
    """
    gc.set_threshold(100_000)  # starting makes little garbage; the gateway sets it back
    from msgspec.structs import replace

    from fairgate.cli import quickstart
    from fairgate.cli.running import announce, explain_failures, load_again, run, run_workers

    if path is None and not urls:
        path = found_config()
    if path is not None and (urls or key or capacity):
        flags = "--upstream, --upstream-key-file and --capacity"
        raise click.UsageError(f"{flags} are for running without a file; set them in {path}.")

    def with_flags(config: Config) -> Config:
        folder = (state_dir or config.state_dir).absolute()
        return replace(config, state_dir=folder, listen=listen or config.listen)

    def discovered() -> Config:
        folder = (state_dir or DEFAULT_STATE_DIR).absolute()
        return with_flags(quickstart.configure(urls, key, capacity, folder))

    with explain_failures():
        config = with_flags(load_or_exit(path)) if path else None
        if workers > 1 and not (config and config.valkey):
            raise click.ClickException(
                "--workers needs a valkey block in the configuration. Without shared state, each "
                "process would grant every reservation, rate limit and budget in full."
            )
        if path is None or config is None:
            run(discovered(), discovered, quickstart.welcome)
        elif workers > 1:
            run_workers(config, workers, lambda: with_flags(load_again(path)), path)
        else:
            run(config, lambda: with_flags(load_again(path)), announce, path)
