"""Which tools a team may call: `*`, `server.*` or `server.tool`. Without a list, none."""

from collections.abc import Callable, Collection, Iterable
from time import monotonic

from fairgate.infra.store import Database
from fairgate.records.audit.changes import change
from fairgate.tenancy.rows import Source, find_row, pack, unpack
from fairgate.tenancy.teams import active_team
from fairgate.wire.contracts.mcp import TOOL_NAME
from fairgate.wire.errors import invalid, quoted

CACHE_SECONDS = 5.0


class Allowlist:
    """One team's patterns."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = frozenset(patterns)
        self._servers = {pattern.partition(".")[0] for pattern in self._patterns}

    def includes_server(self, server: str) -> bool:
        """Whether any pattern could match a tool of this server."""
        return "*" in self._servers or server in self._servers

    def includes_tool(self, server: str, tool: str) -> bool:
        return not self._patterns.isdisjoint(("*", f"{server}.*", f"{server}.{tool}"))


class ToolAllowlists:
    """Reads and replaces the teams' allow-lists in the store, with a short cache."""

    def __init__(self, db: Database, announce: Callable[[], None]) -> None:
        """`announce` tells the other replicas of a change."""
        self._db = db
        self._announce = announce
        self._cache: dict[str, tuple[float, Allowlist]] = {}

    async def of(self, team: str) -> Allowlist:
        # A change replaces the cache, so a read that began before it lands in the old one.
        cache, now = self._cache, monotonic()
        if team not in cache or cache[team][0] <= now:
            cache[team] = now + CACHE_SECONDS, Allowlist(await patterns_of(self._db, team))
        return cache[team][1]

    async def replace(self, actor: str, team: str, patterns: Iterable[str]) -> tuple[str, ...]:
        chosen = tuple(dict.fromkeys(patterns))
        try:
            async with change(self._db, actor=actor, action="team.tools_set", target=team) as made:
                await active_team(made.session, team)
                made.before, made.after = await patterns_of(made.session, team), chosen
                await made.session.execute(
                    "INSERT INTO team_tools (team, patterns) VALUES ($1, $2)"
                    " ON CONFLICT (team) DO UPDATE SET patterns = excluded.patterns",
                    team,
                    pack(chosen),
                )
        finally:
            self.forget()  # even after a failure, since it may have committed
            self._announce()
        return chosen

    def forget(self) -> None:
        self._cache = {}


async def patterns_of(source: Source, team: str) -> tuple[str, ...]:
    row = await find_row(source, "SELECT patterns FROM team_tools WHERE team = $1", team)
    return unpack(row[0]) if row else ()


def check_pattern(pattern: str, servers: Collection[str]) -> None:
    """Raises a 400 unless the pattern is well formed and names a configured server."""
    server, _, tool = pattern.partition(".")
    if pattern == "*":
        return
    if tool != "*" and not TOOL_NAME.fullmatch(tool):
        why = "a pattern is '*', 'server.*' or 'server.tool'"
    elif server not in servers:
        why = f"there is no mcp_server {quoted(server)}"
    else:
        return
    raise invalid("tools", f"'tools' has {quoted(pattern)}: {why}.")
