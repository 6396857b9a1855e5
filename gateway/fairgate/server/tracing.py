"""Traces in a running gateway."""

from fairgate.server.core import Core
from fairgate.telemetry.tracer import Tracer


async def add_tracing(core: Core) -> None:
    tracer = core.pipeline.tracer = Tracer("fairgate", core.metrics)
    core.stack.push_async_callback(tracer.close)
    tracer.configure(core.live.config.tracing)
    core.live.on_change.append(lambda: tracer.configure(core.live.config.tracing))
