"""Choosing among a model's upstreams."""

from collections.abc import Collection
from time import monotonic

from fairgate.config import schema
from fairgate.upstreams.upstream import Server, Upstream


class Route:
    def __init__(self, upstreams: list[Upstream]) -> None:
        self.upstreams = upstreams
        self._turn = 0

    def choose(self, tried: Collection[Upstream]) -> Upstream:
        """The least busy of the best class: healthy, then untried, then not cooling down.

        There is always an answer. When all look down, trying one costs little and the health
        checks may be the ones that are wrong.
        """
        if len(self.upstreams) == 1:
            return self.upstreams[0]
        now = monotonic()
        # Ties rotate, or an idle pool would send everything to its first upstream.
        self._turn = (self._turn + 1) % len(self.upstreams)
        return min(
            self.upstreams[self._turn :] + self.upstreams[: self._turn],
            key=lambda upstream: (
                not upstream.server.healthy,
                upstream in tried,
                upstream.server.cooling_until > now,
                upstream.server.in_flight,
            ),
        )


def build_routes(config: schema.Config) -> dict[str, Route]:
    """By model name."""
    servers: dict[object, Server] = {}
    routes = {}
    for model in config.model:
        upstreams = []
        for settings in model.upstream:
            identity = settings.base_url, settings.ca_file
            if identity not in servers:
                servers[identity] = Server(settings, config.limits.connect_timeout)
            upstreams.append(Upstream(settings, servers[identity], model.key_file))
        routes[model.name] = Route(upstreams)
    return routes
