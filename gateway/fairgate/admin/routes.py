"""Every admin route."""

from fairgate.admin.backend import Backend
from fairgate.admin.desk import Desk
from fairgate.admin.keys import add_key_routes
from fairgate.admin.reports import add_report_routes
from fairgate.web.app import App


def add_admin_routes(app: App, backend: Backend) -> None:
    desk = Desk(app, backend.authenticator)
    add_key_routes(desk, backend.keys, backend.authenticator)
    add_report_routes(desk, backend.db, backend.ledger, backend.admission)
