"""The seeded run: three tenants' calls, and what goes wrong with them, scene by scene.

The seed picks the order of scenes, and each call's API, tenant, prompt, length and fate. A scene
waits for the engine to be in the state that it needs, so a slow machine only makes it longer.
"""

import asyncio
import contextlib
import itertools
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

import httpx

from fairgate.toolkit.engine.passages import PASSAGES
from tests.support.processes import Gateway, model_block, write_config
from tests.system.billing.books import Books
from tests.system.billing.calls import APIS, TOOLS, Call, request_body
from tests.system.billing.engines import SLOTS, gauge
from tests.system.billing.relay import Relay

# Each tenant writes its own kinds of text, so that wrong estimates do not cancel out.
TEXTS = {"north": ["prose"], "south": ["code", "figures"], "west": ["chinese", "prose"]}
ORGS = "".join(
    f'org "{name}" {{\nshare = {share}\nteam "{name}" {{}}\n}}\n'
    for name, share in zip(TEXTS, (0.5, 0.25, 0.25), strict=True)
)
TAGS = [f"call{number}x" for number in range(1000)]
SETTINGS = f"""
retry_backoff = "2ms"
health {{\nbreaker_failures = 0\ncooldown = "10ms"\ntimeout = "30s"\n}}
limits {{ drain_timeout = "100ms" }}
tags {{ allowed = [{", ".join(f'"{tag}"' for tag in TAGS)}] }}
"""
ENDLESS = 1200  # tokens; more than any scene waits for


@dataclass(frozen=True)
class Size:
    tokens: int  # in a middling answer
    passages: int  # at most, in a prompt
    crowd: int  # calls in one crowd
    seconds: float  # about what such an answer takes in a crowd


class Run:
    def __init__(self, lab, engine, seed, size):
        self.calls, self.events = [], Counter()
        self._lab, self._engine, self._size = lab, engine, size
        self._random = random.Random(seed)
        self._apis = {stream: self._deal(APIS) for stream in (True, False)}
        self._tenants = self._deal(TEXTS)
        self._folder = lab.path("gateway")
        self._relay = Relay(engine.url)

    async def play(self):
        """Plays every scene, and again those that missed their event. Returns the books."""
        scenes = {
            self._crowd: ["finished, streamed", "finished, unstreamed", "reloaded"],
            self._leave: ["disconnected", "timed out while written"],
            self._leave_with_tools: ["timed out while written, with tools"],
            self._leave_early: ["left while its prompt was read"],
            self._wait_in_vain: [
                "timed out in the engine's queue",
                "timed out in the engine's queue, with tools",
            ],
            self._pause: ["paused and finished", "timed out after a pause"],
            self._cancel: ["cancelled and queued again", "cancelled in mid-stream"],
            self._retry: ["retried"],
            self._restart: ["cut by a restart, streamed", "cut by a restart, unstreamed"],
        }
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with (
            self._relay.listening() as self._relay_url,
            httpx.AsyncClient(trust_env=False, timeout=None, limits=limits) as self._http,
        ):
            self.gateway = self._lab.own(Gateway(self._configure("engine")))
            self._keys = {tenant: self.gateway.key(tenant) for tenant in TEXTS}
            due = [*scenes, self._crowd]
            for _ in range(4):
                for scene in self._random.sample(due, len(due)):
                    await scene()
                    await self._engine_has(0)
                await asyncio.to_thread(self.gateway.assert_nothing_held)
                books = Books(self.calls, self._engine.tallies(), self.gateway, self.events)
                due = [scene for scene in scenes if not all(map(books.events.get, scenes[scene]))]
                if not due:
                    break
            books.missed = [e for e in itertools.chain(*scenes.values()) if not books.events[e]]
        return books

    # Scenes

    async def _crowd(self):
        """More clients than slots. A few give up, and the gateway is reloaded under them."""
        calls = [self._call("crowd") for _ in range(self._size.crowd)]
        for call in calls[::8]:
            call.leaves_after = self._length() // 2  # if it streams
        hasty = [self._call("crowd") for _ in calls[::8]]  # these time out at any moment
        patience = {call: self._random.uniform(0, self._size.seconds) for call in hasty}
        calls = self._random.sample(calls + hasty, len(calls + hasty))
        clients = asyncio.Semaphore(SLOTS + 3)

        async def make(call):
            async with clients:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._start(call), patience.get(call))

        crowd = asyncio.gather(*map(make, calls))
        await self._written(self._size.tokens, unless=[crowd])
        await self._reload("engine")
        self.events["reloaded"] += not crowd.done()
        await crowd

    async def _leave(self):
        """On each API, a client leaves its stream, and one stops waiting for a whole answer."""
        for _ in APIS:
            stream = self._call("leave", stream=True, tokens=ENDLESS)
            stream.leaves_after = self._length() // 2
            whole = self._start(self._call("leave", stream=False, tokens=ENDLESS))
            await self._start(stream)
            await _give_up([whole])

    async def _leave_with_tools(self):
        """Clients stop waiting for answers that the gateway has to ask for whole."""
        calls = [self._with_tools("leave", path, model="direct") for path in TOOLS]
        await _give_up(await self._fill(calls))

    async def _leave_early(self):
        """Clients leave while the engine reads their long prompts."""
        for stream in (True, False):
            call = self._call("early", "north", stream=stream, passages=3 * self._size.passages)
            started = [self._start(call)]
            await self._until(lambda page: gauge(page, "num_requests_running"), started)
            await _give_up(started)
            await self._engine_has(0)

    async def _wait_in_vain(self):
        """Clients time out while their calls wait in an engine that is full."""
        busy = [self._call("wait", model="direct", tokens=ENDLESS) for _ in range(SLOTS)]
        busy = await self._fill(busy)
        streams = [False] * len(APIS) + [True] * 2
        waiting = [self._start(self._call("wait", model="direct", stream=s)) for s in streams]
        waiting += [self._start(self._with_tools("wait", path, model="direct")) for path in TOOLS]
        await self._engine_has(SLOTS + len(waiting), unless=busy)
        await self._written(self._size.tokens, unless=busy)
        await _give_up(waiting)
        while busy:
            await self._engine_has(len(busy), unless=busy)
            await _give_up([busy.pop()])

    async def _pause(self):
        """The engine pauses two borrowers for an owner. The later one's client times out."""
        borrowers = await self._fill(self._borrowers("pause", [True, None, None, False]))
        pauses = await self._metric("num_preemptions_total")
        owners = [self._start(self._call("pause", "north")) for _ in range(2)]
        await self._until(lambda page: gauge(page, "num_preemptions_total") >= pauses + 2, owners)
        await self._written(self._size.tokens // 2, unless=owners)
        await _give_up(borrowers[-1:])
        await asyncio.wait([*borrowers, *owners])

    async def _cancel(self):
        """The gateway cancels borrowers for an owner: first streams, then unstreamed calls."""
        await self._reload("cancel")
        for stream in (True, False):
            borrowers = await self._fill(self._borrowers("cancel", [stream] * SLOTS))
            owner = self._start(self._call("cancel", "north", tokens=self._size.tokens))
            await asyncio.wait([*borrowers, owner])
        await self._reload("engine")

    async def _retry(self):
        """The connection to the engine breaks while it answers, before the client has content."""
        calls = [self._call("retry", model="relayed", stream=s) for s in (True, False, False)]
        for call in calls:
            self._relay.break_once(call.tag, 200 if call.stream else 3000)
        await asyncio.gather(*map(self._start, calls))

    async def _restart(self):
        """SIGTERM, with calls that outlast the drain."""
        streams = [True, False] * (SLOTS // 2)
        calls = [self._call("restart", model="direct", stream=s, tokens=ENDLESS) for s in streams]
        running = await self._fill(calls)
        await self._written(self._size.tokens, unless=running)
        assert await asyncio.to_thread(self.gateway.stop) == 0
        assert "Traceback" not in self.gateway.output(), self.gateway.output()
        await asyncio.wait(running)
        await asyncio.to_thread(self.gateway.start)

    # Calls

    def _deal(self, choices):
        """Yields all the choices in a random order, again and again."""
        while True:
            yield from self._random.sample(list(choices), len(choices))

    def _length(self):
        return self._random.randint(self._size.tokens // 2, self._size.tokens * 3 // 2)

    def _call(
        self,
        scene,
        tenant=None,
        *,
        model="pooled",
        stream=None,
        tokens=None,
        passages=None,
        path=None,
    ):
        tenant, tag = tenant or next(self._tenants), TAGS[len(self.calls)]
        stream = self._random.random() < 0.5 if stream is None else stream
        path, kind = path or next(self._apis[stream]), self._random.choice(TEXTS[tenant])
        # The opening is the same each time, so some of it is found in the prefix cache.
        passages = self._random.randint(1, self._size.passages) if passages is None else passages
        text = (f"{tag} " if scene == "early" else "") + "".join(PASSAGES[kind]) * passages
        text += f" [text={kind}] [tokens={ENDLESS}] Write a very long story about {tag}:"
        body = request_body(path, text, model, tokens or self._length(), stream)
        self.calls.append(Call(tag, tenant, scene, path, body | {"temperature": 0}))
        return self.calls[-1]

    def _with_tools(self, scene, path, model):
        call = self._call(scene, model=model, stream=False, tokens=ENDLESS, passages=1, path=path)
        call.body["tools"] = TOOLS[path]
        return call

    def _borrowers(self, scene, streams):
        tenant, tokens = self._random.choice(["south", "west"]), self._size.tokens * 2
        return [self._call(scene, tenant, stream=stream, tokens=tokens) for stream in streams]

    def _start(self, call):
        return asyncio.create_task(call.make(self._http, self.gateway.url, self._keys[call.tenant]))

    async def _fill(self, calls):
        """Starts the calls one by one, and lets the engine write a little for all of them."""
        started = []
        for call in calls:
            started.append(self._start(call))
            await self._engine_has(len(started), unless=started)
        await self._written(2 * len(calls), unless=started)
        return started

    # The gateway

    def _configure(self, reclaim):
        models = model_block("pooled", self._engine.url)
        models += model_block("direct", self._engine.url, pool=None)
        models += model_block("relayed", self._relay_url, pool=None)
        pool = f'capacity = {SLOTS}\nreclaim = "{reclaim}"\nreclaim_grace = "50ms"'
        return write_config(self._folder, SETTINGS + models, pool=pool, orgs=ORGS)

    async def _reload(self, reclaim):
        def count():
            return asyncio.to_thread(self.gateway.metric, "reloads_total", outcome="ok")

        before, deadline = await count(), time.monotonic() + 60
        self._configure(reclaim)
        self.gateway.process.send_signal(signal.SIGHUP)
        while await count() == before:
            assert time.monotonic() < deadline, self.gateway.output()
            await asyncio.sleep(0.02)

    # The engine

    async def _page(self):
        return (await self._http.get(f"{self._engine.url}/metrics")).text

    async def _metric(self, name):
        return gauge(await self._page(), name)

    async def _until(self, condition, unless=()):
        """Waits for the engine's metrics to show something, unless one of these calls ends."""
        deadline = time.monotonic() + 90
        while not (condition(await self._page()) or any(call.done() for call in unless)):
            assert time.monotonic() < deadline, "gave up waiting for the engine"
            await asyncio.sleep(self._size.seconds / 60)

    async def _engine_has(self, requests, unless=()):
        states = ("num_requests_running", "num_requests_waiting")
        await self._until(lambda page: sum(gauge(page, s) for s in states) == requests, unless)

    async def _written(self, tokens, unless=()):
        goal = await self._metric("generation_tokens_total") + tokens
        await self._until(lambda page: gauge(page, "generation_tokens_total") >= goal, unless)


async def _give_up(calls):
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
