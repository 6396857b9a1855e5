"""Caps on what a scope may spend in a day, a week or a month."""
