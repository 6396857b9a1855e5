"""The guardrails sidecar: finds secrets and personal data, and classifies texts."""
