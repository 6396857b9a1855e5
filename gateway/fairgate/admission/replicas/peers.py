"""What any feature may need of the other replicas. Without Valkey there are none."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable

from fairgate.admission.replicas.link import Link


class Peers:
    def __init__(self, link: Link | None = None) -> None:
        self._link = link
        self._callbacks: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._unsent: set[str] = set()
        if link is not None:
            link.listen("changed", list[str], lambda _, topics: self._call(topics))
            link.on_join.append(self._catch_up)

    def on_change(self, topic: str, callback: Callable[[], None]) -> None:
        """Called when another replica has announced the topic, or may have done so unheard."""
        self._callbacks[topic].append(callback)

    def announce(self, topic: str) -> None:
        """Call once a change is in the store, to have the others read it from there."""
        if self._link is not None:
            if not self._unsent:
                asyncio.get_running_loop().call_soon(self._send, self._link)
            self._unsent.add(topic)

    def on_word(self, topic: str, reader: Callable[[str], None]) -> None:
        if self._link is not None:
            self._link.listen(topic, str, lambda _, word: reader(word))

    def tell(self, topic: str, word: str) -> None:
        """For what is not in the store. A replica that is away from Valkey never hears it."""
        if self._link is not None:
            self._link.post(topic, word)

    def leads(self) -> bool:
        """True on one replica: the longest in the roster, as it was last heard."""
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
        """What was said in a gap, by either side, is lost."""
        if self._link is not None and self._link.gaps:
            self._call(self._callbacks)
            for topic in self._callbacks:
                self.announce(topic)
