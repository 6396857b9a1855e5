"""Each model's upstreams. Which one gets a request is the scheduler's decision."""

from collections.abc import Mapping

from fairgate.config import schema
from fairgate.upstreams.upstream import Server, Upstream

Route = dict[str, Upstream]  # by engine


def build_routes(
    config: schema.Config, keys: Mapping[schema.SecretRef, str], known: Mapping[str, Server]
) -> dict[str, Route]:
    """By model name. A server that is `known` keeps its connections, its load and its health."""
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
