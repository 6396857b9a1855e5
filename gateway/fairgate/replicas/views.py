"""One pool out of the replicas' views of it, which differ during a rolling reload.

- The settings are those that were read last.
- The engines are all that any replica has, and a request gets only those of its own replica.
- An engine is down when most of the replicas that have it say so. One that says so against the
  others keeps its own requests away from it.
"""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from fairgate.admission.policies import Routes
from fairgate.fairshare.messages import Policy
from fairgate.replicas.messages import View


def route_name(replica: str, model: str) -> str:
    return f"{replica} {model}"


def merge(views: Mapping[str, View], part: tuple[int, int]) -> tuple[Policy, Routes, set[str]]:
    ordered = sorted(views.values(), key=lambda view: view.since)
    engines = {name: slots for view in ordered for name, slots in view.policy.engines.items()}
    policy = replace(ordered[-1].policy, engines=engines, part=part)
    if policy.ceiling is not None:
        policy = replace(policy, capacity=max(1, sum(filter(None, engines.values()))))
    votes: Counter[str] = Counter()
    for view in ordered:
        votes.update({name: 1 if name in view.down else -1 for name in view.policy.engines})
    down = {name for name in engines if votes[name] > 0}
    routes = {}
    for replica, view in views.items():
        shunned = view.down - down
        for model, route in view.routes.items():
            routes[route_name(replica, model)] = (
                tuple(e for e in route if e not in shunned) or route
            )
    return policy, routes, down
