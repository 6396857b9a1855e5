"""Adds each optional feature to a running gateway."""
