"""Guardrails in a running gateway."""

from fairgate.server.core import Core


async def add_guardrails(core: Core) -> None:
    pass
