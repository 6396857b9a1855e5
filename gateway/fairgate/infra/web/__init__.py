"""Serving HTTP with Sanic. Everything that relies on Sanic's internals is in this package."""
