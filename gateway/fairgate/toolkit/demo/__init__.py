"""The demo: the real gateway, a simulated engine and two institutions."""
