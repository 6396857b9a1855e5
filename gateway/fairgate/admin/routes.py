"""Every admin route."""

from fairgate.admin.calls import Backend
from fairgate.admin.handlers.allowlists import add_allowlist_routes
from fairgate.admin.handlers.budgets import add_budget_routes
from fairgate.admin.handlers.health import add_upstream_routes
from fairgate.admin.handlers.keys import add_key_routes, add_rotation_routes
from fairgate.admin.handlers.lookups import add_lookup_routes
from fairgate.admin.handlers.orgs import add_org_routes
from fairgate.admin.handlers.reports import add_report_routes
from fairgate.admin.handlers.roles import add_member_routes, add_role_routes
from fairgate.admin.handlers.teams import add_project_routes, add_team_routes
from fairgate.admin.handlers.users import add_people_routes, add_token_routes, add_user_routes
from fairgate.admin.openapi import add_openapi_route
from fairgate.admin.router import AdminRouter


def add_admin_routes(desk: AdminRouter, backend: Backend) -> None:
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
