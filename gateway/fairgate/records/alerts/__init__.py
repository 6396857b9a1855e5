"""Alerts for people: raised once, kept in the store, and delivered by webhook and e-mail."""
