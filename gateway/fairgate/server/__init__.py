"""Putting the parts together, and the life of the process."""
