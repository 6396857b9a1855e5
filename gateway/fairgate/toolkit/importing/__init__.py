"""Turns other gateways' configurations into ours."""
