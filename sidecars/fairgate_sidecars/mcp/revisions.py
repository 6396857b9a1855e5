"""The revisions of the protocol that are spoken, on both sides."""

from importlib.metadata import version

MODERN = "2026-07-28"
HANDSHAKE = ("2025-11-25", "2025-06-18", "2025-03-26")  # newest first
SUPPORTED = (MODERN, *HANDSHAKE)

IDENTITY = {"name": "fairgate", "version": version("fairgate")}
