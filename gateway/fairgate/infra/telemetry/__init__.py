"""Metrics and logs. Neither ever holds a prompt, an answer or a secret."""
