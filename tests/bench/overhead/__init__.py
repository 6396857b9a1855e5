"""What the gateway adds to a call, beside vllm-router and LiteLLM. The method is in `measure`."""
