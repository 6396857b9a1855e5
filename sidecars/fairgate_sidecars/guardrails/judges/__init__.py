"""The guardrails that pass a verdict on a whole text."""
