"""The demo's picture: redrawn in place on a terminal, a line a second anywhere else."""

from dataclasses import dataclass
from time import monotonic

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Row:
    name: str
    reserved: int
    own: int
    borrowed: int
    waiting: int
    longest_wait: float | None


class Board:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._console = Console(highlight=False)
        self._live = Live(console=self._console, auto_refresh=False)
        self._caption = ""
        self._next_line = 0.0

    def __enter__(self) -> "Board":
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
