"""The eval gate. A case is asked in one or more attempts; one model's attempts are a run."""
