"""Admission for several processes, which share their state through Valkey.

replica   one gateway process
session   one unbroken stretch of a replica's membership; what it holds in Valkey ends with it
roster    the sessions, and which of them holds each pool's lease
holder    the replica that runs a pool's scheduler
gap       the time between two sessions. Requests wait out a short one
alone     in a longer gap: the replica serves within its own part of every limit
place     the roster and the replica's name in it, from which that part follows

A replica's own records are the truth about its requests. Within a session it sends changes, in
order; at the start of each, and to each new holder, it sends everything.
"""
