"""Every admin route."""

from fairgate.admin.allowlists import add_allowlist_routes
from fairgate.admin.backend import Backend
from fairgate.admin.budgets import add_budget_routes
from fairgate.admin.desk import Desk
from fairgate.admin.keys import add_key_routes, add_rotation_routes
from fairgate.admin.lookups import add_lookup_routes
from fairgate.admin.members import add_member_routes
from fairgate.admin.openapi import add_openapi_route
from fairgate.admin.orgs import add_org_routes
from fairgate.admin.people import add_people_routes
from fairgate.admin.reports import add_report_routes
from fairgate.admin.roles import add_role_routes
from fairgate.admin.teams import add_project_routes, add_team_routes
from fairgate.admin.upstreams import add_upstream_routes
from fairgate.admin.users import add_token_routes, add_user_routes


def add_admin_routes(desk: Desk, backend: Backend) -> None:
    add_user_routes(desk, backend)
    add_token_routes(desk, backend.db)
    add_people_routes(desk, backend)
    add_role_routes(desk, backend)
    add_org_routes(desk, backend)
    add_team_routes(desk, backend)
    add_project_routes(desk, backend)
    add_key_routes(desk, backend)
    add_rotation_routes(desk, backend)
    add_allowlist_routes(desk, backend)
    add_budget_routes(desk, backend)
    add_report_routes(desk, backend)
    add_upstream_routes(desk, backend)
    add_lookup_routes(desk, backend)
    add_member_routes(desk, backend.db)
    add_openapi_route(desk)
