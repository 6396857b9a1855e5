"""Fairgate, an LLM gateway for GPU clusters that several institutions share.

The public surface is the command line, the configuration, the HTTP routes and the metrics
(docs/changelog.md). The Python modules are internal.
"""
