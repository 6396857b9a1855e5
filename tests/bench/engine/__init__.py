"""Step time, KV memory and reclaim by default, measured through the gateway in real time."""
