"""From an API's events to its whole answer, and back."""
