"""Drains reach every replica, and each knows what the others have running on an upstream."""

import asyncio
from collections import Counter
from time import time

from msgspec import Struct

from fairgate.replicas.link import Link
from fairgate.server.live import Live

TELL_SECONDS = 0.1


class _News(Struct):
    drains: dict[str, tuple[float, bool]]  # by engine: when it was last drained or resumed, which
    inflight: dict[str, int]  # by URL


class SharedUpstreams:
    def __init__(self, link: Link, live: Live) -> None:
        self._link = link
        self._live = live
        self._drains: dict[str, tuple[float, bool]] = {}
        self._present: set[str] = set()
        self._inflight: dict[str, dict[str, int]] = {}  # by session
        self._told: _News | None = None
        live.on_drain, live.inflight_elsewhere = self._mark, self._elsewhere
        live.on_change.append(self._apply)
        link.listen("upstreams", _News, self._hear)
        link.on_change.append(self._meet)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TELL_SECONDS)
            self._tell()

    def _mark(self, engines: set[str], draining: bool) -> None:
        for engine in engines:
            last, _ = self._drains.get(engine, (0, False))
            self._drains[engine] = (max(time(), last + 0.001), draining)
        self._tell()

    def _tell(self) -> None:
        inflight: Counter[str] = Counter()
        for server in self._live.roster.servers():
            inflight[server.url] += server.in_flight
        if (news := _News(dict(self._drains), dict(+inflight))) != self._told:
            self._told = news
            self._link.post("upstreams", news)

    def _meet(self) -> None:
        members = self._link.roster.members if self._link.state == "shared" else ()
        self._inflight = {each: load for each, load in self._inflight.items() if each in members}
        self._told = None
        self._tell()

    def _hear(self, sender: str, news: _News) -> None:
        self._inflight[sender] = news.inflight
        newer = {e: d for e, d in news.drains.items() if d[0] > self._drains.get(e, (0, False))[0]}
        if newer:
            self._drains |= newer
            self._apply()

    def _apply(self) -> None:
        roster = self._live.roster
        present = roster.drained.union(*roster.routes.values())
        # As in one process, an upstream that leaves and comes back is no longer drained.
        for gone in (self._present - present) & self._drains.keys():
            self._drains[gone] = (self._drains[gone][0], False)
        self._present = present
        drained = {engine for engine, (_, draining) in self._drains.items() if draining} & present
        if drained != roster.drained:
            self._live.set_drained(drained)

    def _elsewhere(self, url: str) -> int:
        return sum(load.get(url, 0) for load in self._inflight.values())
