"""The gateway's side of MCP: who may call which tool, and the record of each call."""
