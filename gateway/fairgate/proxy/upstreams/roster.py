"""Keeps each model's current upstreams: the configured and the discovered, less the drained.

Which of them gets a request is the scheduler's decision.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from fairgate.infra.config import schema
from fairgate.proxy.upstreams.discovery import DiscoveredUpstream
from fairgate.proxy.upstreams.upstream import Server, Upstream

Route = dict[str, Upstream]  # by engine


def with_discovered(
    config: schema.Config, found: Mapping[schema.Discover, Sequence[DiscoveredUpstream]]
) -> schema.Config:
    """The configuration with each model's discovered upstreams added after its stated ones."""
    models = (
        replace(model, upstream=(*model.upstream, *found.get(model.discover, ())))
        if model.discover
        else model
        for model in config.model
    )
    return replace(config, model=tuple(models))


def build_routes(
    config: schema.Config, keys: Mapping[schema.SecretRef, str], known: Mapping[str, Server]
) -> dict[str, Route]:
    """Each model's route, by name. A `known` server keeps its connections, load and health."""
    servers = dict(known)
    routes: dict[str, Route] = {}
    for model in config.model:
        route = routes[model.name] = {}
        for settings in model.upstream:
            if settings.engine not in servers:
                servers[settings.engine] = Server(settings, config.limits.connect_timeout)
            server = servers[settings.engine]
            server.origin.connect_timeout = config.limits.connect_timeout
            key = settings.key_file or model.key_file
            route[settings.engine] = Upstream(settings, server, keys[key] if key else None, model)
    return routes


class UpstreamState(Struct):
    model: str
    name: str
    url: str
    healthy: bool
    draining: bool  # it gets no new request
    inflight: int  # on its server, for all models


class UpstreamControl(Protocol):
    """What the admin API may do with upstreams."""

    def states(self) -> list[UpstreamState]: ...

    def drain(self, name: str, model: str | None, *, draining: bool) -> None: ...


class Roster:
    """The routes that requests take now, and the servers that are draining."""

    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}  # without the draining
        self.listed: dict[schema.Discover, list[DiscoveredUpstream]] = {}
        self.drained: set[str] = set()  # engines
        self._all_routes: dict[str, Route] = {}

    def update(self, config: schema.Config, keys: dict[schema.SecretRef, str]) -> schema.Config:
        """Rebuilds the routes, and returns the configuration with the discovered upstreams."""
        config = with_discovered(config, self.listed)
        known = {
            up.server.engine: up.server for r in self._all_routes.values() for up in r.values()
        }
        present = build_routes(config, keys, known)
        self.drained &= {engine for route in present.values() for engine in route}
        self.routes = {
            model: {engine: up for engine, up in route.items() if engine not in self.drained}
            for model, route in present.items()
        }
        # One that has left stays in sight for as long as requests still run on it.
        for model, route in self._all_routes.items():
            for engine, upstream in route.items():
                if upstream.server.in_flight:
                    present.setdefault(model, {}).setdefault(engine, upstream)
        self._all_routes = present
        return config

    def servers(self) -> set[Server]:
        return {
            upstream.server for route in self._all_routes.values() for upstream in route.values()
        }

    def upstreams(self) -> list[tuple[str, Upstream]]:
        """Every upstream, draining or not, with the name of its model."""
        return [(model, up) for model, route in self._all_routes.items() for up in route.values()]

    def engines_named(self, name: str, model: str | None) -> set[str]:
        routes = [route for each, route in self._all_routes.items() if model in (None, each)]
        return {engine for route in routes for engine, up in route.items() if up.name == name}

    def states(self) -> list[UpstreamState]:
        states = []
        for model, route in self._all_routes.items():
            for engine, upstream in route.items():
                server, draining = upstream.server, engine not in self.routes.get(model, ())
                if server.in_flight or engine in self.drained or not draining:
                    state = (server.url, server.healthy, draining, server.in_flight)
                    states.append(UpstreamState(model, upstream.name, *state))
        return states
