"""The MCP sidecar: it reads what clients send, and alone talks to the tool servers."""
