"""The demo's load: real requests through the gateway, and a view of what the engine runs."""

import asyncio
import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass, field
from decimal import Decimal
from time import monotonic

import httpx
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from fairgate.admission.fairshare.accounts import apportion

MODEL = "simulated"
CAPACITY = 16
PHASE_SECONDS = 7.0
ANSWER_TOKENS = (100, 250)

# What happens, and how many clients the university and the institute keep busy meanwhile.
PHASES = (
    ("The university is idle, so the institute borrows its slots.", (0, 18)),
    ("The university returns and gets its 13 slots back.", (13, 18)),
    ("The institute is idle, so the university borrows its slots.", (18, 0)),
    ("The institute returns and gets its 3 slots back.", (18, 3)),
)


@dataclass
class Institution:
    """An organisation of the demo, with its running clients and their latest waits."""

    name: str
    share: Decimal
    key: str
    salt: str | None  # how the engine's sequences are told apart
    clients: list[asyncio.Task[None]] = field(default_factory=list)
    waits: deque[float] = field(default_factory=lambda: deque(maxlen=16))


@dataclass(frozen=True)
class Row:
    """One institution's line in the display."""

    name: str
    reserved: int
    own: int
    borrowed: int
    waiting: int
    longest_wait: float | None


async def play_traffic(gateway_url: str, engine_url: str, institutions: list[Institution]) -> None:
    """Plays the phases over and over, until it is cancelled."""
    reserved = apportion(CAPACITY, {each.name: each.share for each in institutions})
    limits = httpx.Limits(max_connections=None)
    http = httpx.AsyncClient(trust_env=False, timeout=None, limits=limits)
    with Display(CAPACITY) as display:
        async with http, asyncio.TaskGroup() as group:
            for caption, counts in itertools.cycle(PHASES):
                for each, clients in zip(institutions, counts, strict=True):
                    each.waits.clear()
                    while len(each.clients) > clients:
                        each.clients.pop().cancel()
                    while len(each.clients) < clients:
                        each.clients.append(group.create_task(_client(http, gateway_url, each)))
                ends = monotonic() + PHASE_SECONDS
                while monotonic() < ends:
                    await asyncio.sleep(0.2)
                    state = (await http.get(f"{engine_url}/sim/state")).json()
                    running = Counter(sequence["salt"] for sequence in state["running"])
                    rows = [
                        _row(one, reserved[one.name], running[one.salt]) for one in institutions
                    ]
                    display.show(caption, rows)


def _row(institution: Institution, reserved: int, running: int) -> Row:
    return Row(
        name=institution.name,
        reserved=reserved,
        own=min(running, reserved),
        borrowed=max(0, running - reserved),
        waiting=max(0, len(institution.clients) - running),
        longest_wait=max(institution.waits, default=None),
    )


async def _client(http: httpx.AsyncClient, url: str, institution: Institution) -> None:
    headers = {"authorization": f"Bearer {institution.key}"}
    while True:
        prompt = f"Keep writing. [tokens={random.randint(*ANSWER_TOKENS)}]"
        body = {"model": MODEL, "stream": True, "messages": [{"role": "user", "content": prompt}]}
        sent = monotonic()
        async with http.stream(
            "POST", f"{url}/v1/chat/completions", json=body, headers=headers
        ) as response:
            if response.is_success:
                institution.waits.append(monotonic() - sent)  # headers come with the first token
            else:
                await asyncio.sleep(1)
            await response.aread()


class Display:
    """Shows the slots: redrawn in place on a terminal, and as a line a second anywhere else."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._console = Console(highlight=False)
        self._live = Live(console=self._console, auto_refresh=False)
        self._caption = ""
        self._next_line = 0.0

    def __enter__(self) -> "Display":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, caption: str, rows: list[Row]) -> None:
        if self._live.is_started:
            return self._live.update(self._panel(caption, rows), refresh=True)
        if caption != self._caption:
            self._caption = caption
            print(caption, flush=True)
        if monotonic() >= self._next_line:
            self._next_line = monotonic() + 1
            parts = (
                f"{row.name}: {row.own:2} own, {row.borrowed:2} borrowed, {row.waiting:2} waiting"
                for row in rows
            )
            print("  " + "  |  ".join(parts), flush=True)

    def _panel(self, caption: str, rows: list[Row]) -> Panel:
        table = Table(box=None, header_style="dim", pad_edge=False)
        table.add_column("")
        table.add_column("running")
        for title in ("own", "borrowed", "waiting", "first token"):
            table.add_column(title, justify="right")
        for row in rows:
            bar = Text.assemble(
                ("█" * row.own, "green"),
                ("▒" * row.borrowed, "yellow"),
                ("·" * (self._capacity - row.own - row.borrowed), "dim"),
            )
            wait = "" if row.longest_wait is None else f"≤ {row.longest_wait:.2f} s"
            own = f"{row.own}/{row.reserved}"
            table.add_row(row.name, bar, own, str(row.borrowed), str(row.waiting), wait)
        title = f"simulated engine, {self._capacity} slots"
        return Panel(Group(Text(caption, "bold"), "", table), title=title, width=76)
