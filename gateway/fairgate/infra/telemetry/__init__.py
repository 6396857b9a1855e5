"""Metrics, logs and traces. None of them ever holds a prompt, an answer or a secret."""
