"""vLLM 0.32's HTTP API, one module to a route. Shapes follow tests/captures, nulls included."""
