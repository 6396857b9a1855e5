"""vLLM 0.32's HTTP API. Shapes follow the answers captured from a real one, nulls included."""
