"""Replicas in a running gateway."""

from collections.abc import Callable
from importlib import import_module
from time import monotonic

from fairgate.admission.leases import Configurable
from fairgate.admission.local import LocalAdmission
from fairgate.budgets.keeper import BudgetKeeper
from fairgate.config.schema import Config
from fairgate.replicas.admission import SharedAdmission
from fairgate.replicas.link import Link
from fairgate.replicas.peers import Peers
from fairgate.replicas.place import PlaceFile
from fairgate.server.core import Core
from fairgate.server.replicating_upstreams import SharedUpstreams
from fairgate.valkey import Valkey

# While announcements cannot arrive, the store is asked this often instead.
ALONE_POLL_SECONDS = 1.0
KEEP_PLACE_SECONDS = 1.0


class Replication:
    """Chooses between the parts of a single process and those of a replica."""

    def __init__(self, config: Config, budgets: BudgetKeeper) -> None:
        if config.valkey:  # slow, so not left to the time that joining is allowed
            import_module("redis.asyncio")
        link = self._link = Link(Valkey(config.valkey)) if config.valkey else None
        self._shared = SharedAdmission(link, budgets) if link else None
        self.admission: Configurable = self._shared or LocalAdmission(budgets)
        self.peers = Peers(link)

    def alone(self) -> bool:
        return self._link is not None and self._link.state == "alone"

    def health(self) -> dict[str, object]:
        if self._link is None:
            return {}
        status = {"status": "degraded", "valkey": "away"} if self.alone() else {"valkey": "ok"}
        return {**status, "replicas": self._link.part[1]}

    async def start(self, core: Core) -> None:
        """Last before the first request, so that it leaves first after the last."""
        link, admission = self._link, self._shared
        if link is None or admission is None:
            return
        self._follow_changes(core)
        _sample(core, link, self.alone)
        core.tasks.run("reporting to the other replicas", admission.run())
        core.tasks.run("sharing upstreams", SharedUpstreams(link, core.live).run())
        file = PlaceFile(core.live.config.state_dir / "replicas")
        core.stack.callback(file.close)
        core.stack.push_async_callback(link.close)
        core.stack.callback(admission.close)
        await link.start(file.place)

        async def keep_place() -> None:
            if link.state == "shared":
                file.keep(link.place, monotonic())

        core.tasks.repeat("keeping its place", lambda: KEEP_PLACE_SECONDS, keep_place)

    def _follow_changes(self, core: Core) -> None:
        peers, authenticator, budgets = self.peers, core.backend.authenticator, core.backend.budgets
        authenticator.on_change = lambda: peers.announce("keys")
        peers.on_change("keys", authenticator.outdate_all)
        budgets.on_edit = lambda: peers.announce("budgets")
        peers.on_change("budgets", budgets.attend)

        async def poll() -> None:
            authenticator.doubt_all()
            budgets.attend()

        core.tasks.repeat("polling", lambda: ALONE_POLL_SECONDS if self.alone() else None, poll)


def _sample(core: Core, link: Link, alone: Callable[[], bool]) -> None:
    def sample(name: str, text: str, read: Callable[[], float]) -> None:
        core.metrics.sampled(name, text, "", lambda: [((), read())])

    sample("replicas", "Gateway processes that share the limits.", lambda: link.part[1])
    sample("valkey_away", "1 while it serves within its own part of each limit.", alone)
    sample("valkey_gaps_total", "Times that it lost its session in Valkey.", lambda: link.gaps)
    core.metrics.sampled(
        "pool_lease",
        "1 on the replica that runs the pool's scheduler.",
        "pool",
        lambda: [
            ((pool,), link.state == "shared" and link.roster.leases.get(pool) == link.session)
            for pool in sorted(link.pools)
        ],
    )
