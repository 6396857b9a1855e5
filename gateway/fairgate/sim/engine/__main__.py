"""`python -m fairgate.sim.engine`"""

import argparse
import socket

import uvloop

from fairgate.sim.engine.scheduler import SchedulerConfig
from fairgate.sim.engine.server import serve
from fairgate.sim.engine.settings import Settings
from fairgate.sim.engine.timing import Timing


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fairgate.sim.engine",
        description="A simulated vLLM. It schedules like the real one, but runs no model.",
        epilog="Put [tokens=N] in a prompt to get an answer of N tokens.",
    )
    usual = Settings()

    def number(flag: str, default: float, meaning: str) -> None:
        help_text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=type(default), default=default, metavar="N", help=help_text)

    def switch(flag: str, meaning: str) -> None:
        parser.add_argument(flag, action="store_true", help=meaning)

    parser.add_argument("--host", default="127.0.0.1", help="address to bind (default: 127.0.0.1)")
    number("--port", 8000, "0 picks a free one")
    parser.add_argument(
        "--model", action="append", help="a name to serve; repeatable (default: sim)"
    )
    parser.add_argument("--api-key", help="bearer token to demand on /v1")
    number("--slots", usual.scheduler.slots, "sequences that can run at once")
    number("--kv-blocks", usual.scheduler.kv_blocks, "blocks in the KV cache")
    number("--block-size", usual.scheduler.block_size, "tokens in a block")
    number("--token-budget", usual.scheduler.token_budget, "tokens computed in one step")
    number("--max-model-len", usual.max_model_len, "context length, at most the KV cache's size")
    number("--step-seconds", usual.timing.step_seconds, "time between a sequence's tokens")
    number("--prefill-seconds-per-token", usual.timing.prefill_seconds_per_token, "prompt cost")
    number("--keep-alive-seconds", usual.keep_alive_seconds, "life of an idle connection")
    parser.add_argument("--policy", choices=["priority", "fcfs"], default="priority")
    parser.add_argument(
        "--max-queued", type=int, metavar="N", help="503 past N unfinished sequences"
    )
    switch("--reclaim", "preempt borrowers for a waiting request that is within its share")
    switch("--no-prompt-details", "leave cached tokens out of the usage")
    switch("--ignore-salt", "share the prefix cache across salts")
    switch("--record", "show recent requests, keys included, at /sim/requests")
    switch("--exit-with-stdin", "stop when standard input closes")
    return parser


def settings_from(args: argparse.Namespace) -> Settings:
    return Settings(
        models=tuple(args.model or ["sim"]),
        api_key=args.api_key,
        scheduler=SchedulerConfig(
            slots=args.slots,
            kv_blocks=args.kv_blocks,
            block_size=args.block_size,
            token_budget=args.token_budget,
            by_priority=args.policy == "priority",
            reclaim=args.reclaim,
        ),
        timing=Timing(args.step_seconds, args.prefill_seconds_per_token),
        max_model_len=args.max_model_len,
        max_queued=args.max_queued,
        keep_alive_seconds=args.keep_alive_seconds,
        prompt_details=not args.no_prompt_details,
        ignore_salt=args.ignore_salt,
        record=args.record,
    )


def main() -> None:
    parser = build_parser()
    args = parser.parse_args()
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    try:
        settings = settings_from(args)
        listener = socket.create_server((args.host, args.port), family=family)
    except (ValueError, OverflowError, OSError) as problem:
        parser.error(str(problem))
    uvloop.run(serve(settings, listener, exit_with_stdin=args.exit_with_stdin))


if __name__ == "__main__":
    main()
