"""What the matrix cannot see: a route that is added to the gateway outside the admin package."""

import json
import re
import sys

from tests.e2e.admin.api.matrix import BROWSER_ROWS, ROWS
from tests.e2e.admin.api.office import open_office
from tests.support import processes

TELLS_ITS_ROUTES = """
import json
from fairgate.cli import main
from fairgate.infra.web.listener import Listener

start = Listener.start

async def tell_and_start(listener, app):
    app.get("/admin/planted")(tell_and_start)
    routes = [f"{method} /{route.path}" for route in app.router.routes for method in route.methods]
    print("routes:", json.dumps(routes), flush=True)
    await start(listener, app)

Listener.start = tell_and_start
main()
"""


def test_every_admin_route_of_the_running_gateway_has_a_row(lab, monkeypatch):
    monkeypatch.setattr(processes, "FAIRGATE", [sys.executable, "-c", TELLS_ITS_ROUTES])
    routes = json.loads(open_office(lab).gateway.wait_for(r"routes: (.*)\n")[1])
    served = {
        re.sub(r"<(\w+)[^>]*>", r"{\1}", route.replace(" /admin", " ", 1))
        for route in routes
        if " /admin/" in route
    }
    assert served ^ {*BROWSER_ROWS, *(row.route for row in ROWS)} == {"GET /planted"}
