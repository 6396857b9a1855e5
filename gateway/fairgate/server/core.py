"""The parts of a running gateway that its features are built on."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

from fairgate.admin.backend import Backend
from fairgate.admin.desk import Desk
from fairgate.alerts.courier import Courier
from fairgate.audit.log import AuditLog
from fairgate.inference.pipeline import Pipeline
from fairgate.replicas.peers import Peers
from fairgate.server.live import Live
from fairgate.server.tasks import Tasks
from fairgate.sidecars.fleet import Sidecars
from fairgate.telemetry.metrics import Metrics
from fairgate.web.app import App


@dataclass(frozen=True)
class Core:
    """A feature is added before the first request. What it puts on `stack` is closed after the
    last one, while the store, the sidecars and the features added before it still work."""

    url: str
    app: App
    desk: Desk
    backend: Backend
    live: Live
    pipeline: Pipeline
    sidecars: Sidecars
    courier: Courier
    metrics: Metrics
    tasks: Tasks
    audit: AuditLog
    peers: Peers
    stack: AsyncExitStack
