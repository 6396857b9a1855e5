"""The gateway's side of guardrails: where the texts are, and holding streams back."""
