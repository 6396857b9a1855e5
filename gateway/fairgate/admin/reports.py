"""What was spent, and who holds what now."""

import asyncio

from sanic import HTTPResponse

from fairgate.accounting import reports
from fairgate.accounting.ledger import Ledger
from fairgate.admin.desk import AdminCall, Desk, Permission
from fairgate.admission.leases import Admission
from fairgate.store import Database
from fairgate.web.responses import document, json_response


def add_report_routes(desk: Desk, db: Database, ledger: Ledger, admission: Admission) -> None:
    async def report(query: reports.Query) -> HTTPResponse:
        await ledger.flush()  # a report includes every request that has already ended
        rows = await reports.spend(db, query)
        body = await asyncio.to_thread(reports.render, rows, query.format)  # it can be long
        return document(body, reports.CONTENT_TYPES[query.format])

    @desk.route("GET", "/admin/spend", Permission.READ_SPEND)
    async def spend(call: AdminCall) -> HTTPResponse:
        start, end, group_by, kind = call.query("from", "to", "group_by", "format")
        return await report(
            reports.parse_query(start=start, end=end, group_by=group_by, format=kind)
        )

    @desk.route("GET", "/admin/usage.csv", Permission.READ_SPEND)
    async def usage_csv(call: AdminCall) -> HTTPResponse:
        start, end = call.query("from", "to")
        return await report(
            reports.parse_query(start=start, end=end, group_by="team,pool", format="csv")
        )

    @desk.route("GET", "/admin/fairshare", Permission.READ_FAIRSHARE)
    async def fairshare(call: AdminCall) -> HTTPResponse:
        return json_response({"pools": admission.pools()})
