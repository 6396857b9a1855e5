"""Serves model requests and tool calls. `pipeline` is the life of a request."""
