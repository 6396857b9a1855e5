"""Replays a workload through the real fair-share scheduler and simulated engines.

Time is virtual and nothing is random, so an hour takes seconds and gives the same result twice.
`traces` reads workloads, `run` plays the server's part, and `report` shows what came of it.
"""
