"""The eval gate: runs a golden set against a gateway."""
