"""Each model's upstreams. Which one gets a request is the scheduler's decision."""

from fairgate.config import schema
from fairgate.upstreams.upstream import Server, Upstream

Route = dict[str, Upstream]  # by engine


def build_routes(config: schema.Config) -> dict[str, Route]:
    """By model name."""
    servers: dict[str, Server] = {}
    routes: dict[str, Route] = {}
    for model in config.model:
        route = routes[model.name] = {}
        for settings in model.upstream:
            if settings.engine not in servers:
                servers[settings.engine] = Server(settings, config.limits.connect_timeout)
            route[settings.engine] = Upstream(settings, servers[settings.engine], model.key_file)
    return routes
