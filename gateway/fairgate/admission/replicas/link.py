"""A replica's link to the others through Valkey: its session, the roster, messages and scripts.

Any doubt ends the session: a lost connection, a slow answer, an error, or a heartbeat that is
overdue. So within one, nothing is lost or out of order.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from importlib.resources import files
from itertools import count
from time import monotonic
from typing import Any, Literal

import msgspec

from fairgate.admission.replicas.messages import Message, Roster, replica_of
from fairgate.admission.replicas.place import Place
from fairgate.infra.valkey import Argument, Connection, Misconfigured, Valkey, ValkeyError

SHORT_GAP = 0.25
RETRY_SECONDS = 0.1
JOIN_SECONDS = 2.0  # at the start, beside the time in which a dead member's session expires
# In multiples of the `timeout` setting.
HEARTBEAT, LIFETIME, TRUSTED_FOR = 0.25, 3.0, 2.5

State = Literal["shared", "gap", "alone"]

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Message).decode
log = logging.getLogger("fairgate")


class Link:
    """Keeps joining the other replicas, and tells its listeners how that stands."""

    def __init__(self, valkey: Valkey) -> None:
        self.valkey = valkey
        self.replica = secrets.token_hex(6)
        self.session = ""
        self.state: State = "gap"
        self.roster = Roster()
        self.listed_as = self.replica  # in a roster from before a restart, it is its predecessor
        self.pools: set[str] = set()
        self.gaps = 0
        self.on_join: list[Callable[[], None]] = []  # first in each session
        self.on_change: list[Callable[[], None]] = []  # of the state or the roster
        self._channel, self._members = valkey.key("replicas"), valkey.key("members")
        self._readers: dict[str, tuple[Callable[[bytes], Any], Callable[[str, Any], None]]] = {}
        # Read once: by the next session the files may be gone, or be those of the next release.
        self._sources = {
            name: (files(__package__) / "scripts" / f"{name}.lua").read_bytes()
            for name in ("roster", "rates", "budgets")
        }
        self._scripts: dict[str, bytes] = {}
        self._commands: Connection | None = None
        self._trusted_until = 0.0
        self._problem = "it took too long"
        self._misconfigured = ""  # how, if it is
        self._decided = asyncio.Event()  # set unless in a short gap
        self._gap_timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def part(self) -> tuple[int, int]:
        """This replica's index, and the number of replicas."""
        return self.roster.part(self.listed_as)

    @property
    def place(self) -> Place:
        return Place(self.valkey.fingerprint, self.listed_as, self.roster)

    def shared(self) -> bool:
        """Whether the session holds. Ends an overdue one: a paused process's knowledge is stale."""
        if self.state == "shared" and monotonic() > self._trusted_until:
            self._end_session("this replica was too slow to renew its session")
        return self.state == "shared"

    async def decided(self) -> bool:
        """Waits out a short gap. False if the replica is alone."""
        while not self.shared() and self.state == "gap":
            await self._decided.wait()
        return self.state == "shared"

    async def start(self, last: Place | None = None) -> None:
        """Joins, or without Valkey serves alone in its `last` place. Raises if it has none."""
        self._task = asyncio.create_task(self._keep_joining(), name="valkey")
        try:
            async with asyncio.timeout(JOIN_SECONDS + LIFETIME * self.valkey.settings.timeout):
                await self._decided.wait()
        except TimeoutError:
            if self.state != "shared":
                self._start_alone(last)

    async def close(self) -> None:
        """Leaves the roster, so that the others take over at once."""
        task, self._task = self._task, None
        self._decide("alone")
        if self._commands is not None:
            with suppress(ValkeyError):
                await self._commands.call(*self._roster_command("leave"))
        if task is not None:
            task.cancel()
            await asyncio.wait([task])

    def serve(self, pool: str) -> None:
        """Tells the roster that this replica has the pool, and could hold its lease."""
        self.pools.add(pool)
        if self._commands is not None:
            self._commands.send(*self._roster_command("beat"))

    def listen(self, topic: str, kind: Any, reader: Callable[[str, Any], None]) -> None:
        """Calls `reader` with the sender's session and the body of each message on the topic."""
        self._readers[topic] = (msgspec.json.Decoder(kind).decode, reader)

    def post(self, topic: str, body: object, to: str = "") -> None:
        """Sends a message to one session, or to all others. In a gap it is dropped."""
        if self.state == "shared":
            message = _encode(Message(self.session, topic, msgspec.Raw(_encode(body))))
            self._send(("PUBLISH", f"{self._channel}:{to}" if to else self._channel, message), None)

    def run(
        self,
        script: str,
        keys: Sequence[str],
        args: Sequence[Argument],
        then: Callable[[bytes | None], None] | None = None,
    ) -> None:
        """Runs a script, only while shared. `then` gets its answer, or None if the session ends."""
        head = ("EVALSHA", self._scripts[script], len(keys) + 1, self._members)
        self._send((*head, *keys, self.session, *args), then)

    async def call(
        self,
        script: str,
        keys: Sequence[str],
        args: Sequence[Argument],
        undo: Callable[[bytes], None] | None = None,
    ) -> bytes | None:
        """Runs a script and returns its answer, or None if the session ends.

        If the caller is cancelled, `undo` gets the answer, to give back what the script took.
        """
        future: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()

        def deliver(answer: bytes | None) -> None:
            if not future.done():
                future.set_result(answer)
            elif answer and undo:
                undo(answer)

        self.run(script, keys, args, deliver)
        try:
            return await future
        except asyncio.CancelledError:
            if not future.cancelled():
                deliver(future.result())
            raise

    def _send(self, command: tuple[Argument, ...], then: Callable[[Any], None] | None) -> None:
        commands = self._commands
        assert commands is not None

        def answered(answer: Any) -> None:
            if answer is None or isinstance(answer, ValkeyError):
                if commands is self._commands:
                    self._end_session(str(answer or "this replica's session has expired"))
                answer = None
            if then is not None:
                then(answer)

        commands.send(*command, then=answered)

    async def _keep_joining(self) -> None:
        timeout, short_sessions = self.valkey.settings.timeout, 0
        for number in count(1):
            gaps, started = self.gaps, monotonic()
            async with AsyncExitStack() as stack:
                try:
                    await self._run_session(f"{self.replica}.{number}", stack)
                except ValkeyError as error:
                    if isinstance(error, Misconfigured):
                        self._misconfigured = str(error)
                    self._end_session(str(error))
                except Exception as error:  # or the replica would stay alone for good
                    self._end_session(f"joining failed ({type(error).__name__})")
            if self.gaps == gaps:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            # A Valkey that lets replicas join and then fails them, as a full one does, is away.
            short_sessions = short_sessions + 1 if monotonic() < started + timeout else 0
            if short_sessions > 2:
                await asyncio.sleep(SHORT_GAP + timeout)

    async def _run_session(self, session: str, stack: AsyncExitStack) -> None:
        """Joins, then sends heartbeats. Raises `ValkeyError` when the session has ended."""
        commands, subscription = [await self._connect(stack) for _ in range(2)]
        for name, source in self._sources.items():
            self._scripts[name] = await commands.call("SCRIPT", "LOAD", source)
        subscription.on_message = lambda data: (
            self._on_message(data) if commands is self._commands else None
        )
        for channel in (self._channel, f"{self._channel}:{session}"):
            await subscription.call("SUBSCRIBE", channel)
        timeout, action = self.valkey.settings.timeout, "join"
        self.session, self._commands = session, commands
        self._trusted_until = monotonic() + TRUSTED_FOR * timeout
        while self._task is not None and not subscription.ended.done():
            sent = monotonic()
            subscription.send("PING")
            if not await commands.call(*self._roster_command(action)):
                raise ValkeyError("this replica's session has expired")
            self._trusted_until, action = sent + TRUSTED_FOR * timeout, "beat"
            ends = (commands.ended, subscription.ended)
            await asyncio.wait(ends, timeout=HEARTBEAT * timeout, return_when="FIRST_COMPLETED")
        await asyncio.wait([subscription.ended])
        raise ValkeyError(subscription.ended.result())

    async def _connect(self, stack: AsyncExitStack) -> Connection:
        connection = await self.valkey.connect()
        stack.push_async_callback(connection.close)
        return connection

    def _roster_command(self, action: str) -> tuple[Argument, ...]:
        timeout = round(1000 * self.valkey.settings.timeout)
        pools = " ".join(sorted(self.pools))
        peers = " ".join({*map(replica_of, self.roster.members)} - {self.listed_as})
        head = ("EVALSHA", self._scripts["roster"], 2, self._members, self.valkey.key("leases"))
        return (
            *head,
            action,
            self.session,
            self._channel,
            pools,
            peers,
            timeout,
            LIFETIME * timeout,
        )

    def _on_message(self, data: bytes) -> None:
        try:
            message = _decode(data)
            if message.topic == "roster":
                self._on_roster(msgspec.json.decode(message.body, type=Roster))
            # Whoever the roster has dropped is fenced off, whatever it believes itself.
            elif message.sender in self.roster.members and message.sender != self.session:
                decode, reader = self._readers.get(message.topic, (None, None))
                if decode and reader and self.shared():
                    reader(message.sender, decode(message.body))
        except Exception:
            log.exception("a message from another replica could not be handled")
            self._end_session("a message could not be handled")

    def _on_roster(self, roster: Roster) -> None:
        own = roster.members.get(self.session)
        if self._task is None or (own is None and self.state != "shared"):
            return  # it is from after this session, or from before
        if own is None or monotonic() > self._trusted_until:
            return self._end_session("this replica's session has expired")
        self.roster, self.listed_as = roster, self.replica
        if own.ready and self.state != "shared":
            if self.gaps:
                log.info("sharing through Valkey again, among %d replicas", len(roster.members))
            self._decide("shared")
            for callback in self.on_join:
                callback()
        self._notify()

    def _end_session(self, problem: str) -> None:
        commands, self._commands, self._problem = self._commands, None, problem
        if self.state == "shared":
            log.warning("the session in Valkey has ended: %s", problem)
            self.state, self.gaps = "gap", self.gaps + 1
            self._decided.clear()
            self._gap_timer = asyncio.get_running_loop().call_later(SHORT_GAP, self._go_alone)
            self._notify()
        if commands is not None:
            commands.end(problem)

    def _start_alone(self, last: Place | None) -> None:
        problem = f"cannot join the replicas in Valkey: {self._misconfigured or self._problem}"
        if self._misconfigured:
            raise ValkeyError(problem) from None
        if last is None or last.valkey != self.valkey.fingerprint:
            rule = "Only a replica that has joined before starts without it."
            raise ValkeyError(f"{problem}. {rule}") from None
        log.warning("%s", problem)
        self.roster, self.listed_as, self.gaps = last.roster, last.replica, self.gaps + 1
        self._go_alone()

    def _go_alone(self) -> None:
        log.warning("Valkey is away; carrying on with 1/%d of each limit", self.part[1])
        self._decide("alone")
        self._notify()

    def _decide(self, state: State) -> None:
        self.state = state
        self._decided.set()
        if self._gap_timer is not None:
            self._gap_timer.cancel()

    def _notify(self) -> None:
        for callback in self.on_change:
            callback()
