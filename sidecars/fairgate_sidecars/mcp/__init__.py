"""The MCP sidecar: it parses what clients send, and alone talks to the tool servers.

Both sides speak the revisions below: the modern one, which has no state, and those that begin with
a handshake and may keep a session.
"""

from importlib.metadata import version

MODERN = "2026-07-28"
HANDSHAKE = ("2025-11-25", "2025-06-18", "2025-03-26")  # newest first
SUPPORTED = (MODERN, *HANDSHAKE)

IDENTITY = {"name": "fairgate", "version": version("fairgate")}
