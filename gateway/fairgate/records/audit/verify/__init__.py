"""Checks a log, in the database or in an export, in constant memory. The first fault ends it."""
