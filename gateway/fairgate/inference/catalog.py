"""The models that clients can name."""

from datetime import UTC, datetime

from fairgate.accounting.pricing import Prices
from fairgate.config import schema
from fairgate.guard.tickets import Ticket
from fairgate.tenancy.authenticator import Caller
from fairgate.upstreams.routing import Route
from fairgate.wire.errors import ApiError, quoted
from fairgate.wire.json import Object

_STARTED = datetime.now(UTC).replace(microsecond=0)


class Model:
    def __init__(self, settings: schema.Model, route: Route, capacity: int | None) -> None:
        self.name = settings.name
        self.upstream_name = settings.upstream_model or settings.name
        self.pool = settings.pool
        self.batch = settings.class_ == "batch"
        self.is_guard = settings.class_ == "guard"
        self.extra_fields = frozenset(settings.extra_fields)
        self.media_hosts = settings.media_hosts
        self.prices = Prices(settings.cost)
        self.capacity = capacity  # of its pool
        self.route = route
        self.engines = tuple(route)


class Catalog:
    def __init__(self, config: schema.Config, routes: dict[str, Route]) -> None:
        capacities = {pool.name: pool.capacity for pool in config.pool}
        self.models = {
            model.name: Model(model, routes[model.name], capacities.get(model.pool or ""))
            for model in config.model
        }

    def find(self, name: str, caller: Caller) -> Model:
        """A model that the caller's team may not use looks like one that does not exist."""
        model = self.models.get(name)
        if model is None or not _is_offered(model, caller):
            message = f"The model {quoted(name)} does not exist. GET /v1/models lists the models."
            raise ApiError(404, "model_not_found", message, param="model")
        return model

    def find_for(self, name: str, ticket: Ticket) -> Model:
        if name != ticket.model or name not in self.models:
            message = f"The guard ticket is not for the model {quoted(name)}."
            raise ApiError(404, "model_not_found", message, param="model")
        return self.models[name]

    def describe(self, name: str, caller: Caller) -> Object:
        """One shape with the fields of both vendors, so that either SDK reads it."""
        return {
            "id": self.find(name, caller).name,
            "object": "model",
            "created": int(_STARTED.timestamp()),
            "owned_by": "fairgate",
            "type": "model",
            "display_name": name,
            "created_at": _STARTED,
        }

    def listing(self, caller: Caller) -> Object:
        names = [name for name, model in self.models.items() if _is_offered(model, caller)]
        return {
            "object": "list",
            "data": [self.describe(name, caller) for name in names],
            "has_more": False,
            "first_id": names[0] if names else None,
            "last_id": names[-1] if names else None,
        }


def _is_offered(model: Model, caller: Caller) -> bool:
    return not model.is_guard and (not caller.models or model.name in caller.models)
