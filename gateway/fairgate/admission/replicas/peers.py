"""How any feature reaches the other replicas. Without Valkey there are none."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable

from fairgate.admission.replicas.link import Link


class Peers:
    """Announces changes to the other replicas, and picks one of them to run periodic jobs."""

    def __init__(self, link: Link | None = None) -> None:
        self._link = link
        self._callbacks: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._unsent: set[str] = set()
        if link is not None:
            link.listen("changed", list[str], lambda _, topics: self._call(topics))
            link.on_join.append(self._catch_up)

    def on_change(self, topic: str, callback: Callable[[], None]) -> None:
        """Calls back when another replica announces the topic, and after a gap in case one did."""
        self._callbacks[topic].append(callback)

    def announce(self, topic: str) -> None:
        """Tells the others to read the topic from the store. Call it once the change is there."""
        if self._link is not None:
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._send, self._link)
            self._unsent.add(topic)

    def on_word(self, topic: str, reader: Callable[[str], None]) -> None:
        """Calls `reader` with each text that another replica `tell`s on the topic."""
        if self._link is not None:
            self._link.listen(topic, str, lambda _, word: reader(word))

    def tell(self, topic: str, word: str) -> None:
        """Sends a short text that is not in the store. A replica that is in a gap never gets it."""
        if self._link is not None:
            self._link.post(topic, word)

    def leads(self) -> bool:
        """True on one replica: the longest-standing member of the last roster that it got."""
        link = self._link
        if link is None:
            return True
        link.shared()
        members = link.roster.members
        first = min(members, key=lambda session: (members[session].since, session), default="")
        return link.state != "gap" and first.startswith(link.listed_as)

    def _send(self, link: Link) -> None:
        topics, self._unsent = self._unsent, set()
        link.post("changed", sorted(topics))

    def _call(self, topics: Iterable[str]) -> None:
        for topic in topics:
            for callback in self._callbacks.get(topic, ()):
                callback()

    def _catch_up(self) -> None:
        """Treats every topic as changed on both sides, since a gap loses announcements."""
        if self._link is not None and self._link.gaps:
            self._call(self._callbacks)
            for topic in self._callbacks:
                self.announce(topic)
