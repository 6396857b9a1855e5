"""The gateway's side of guardrails: where texts are, what is held back, and what is audited.

A *slot* is a place in a request or an answer that holds a text. A *scan* takes one text, whole or
growing, through the sidecar's finders and gives *edits*. A *review* is one request's checks.
"""
