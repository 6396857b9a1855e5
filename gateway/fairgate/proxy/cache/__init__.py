"""The response cache: what is the same request, where answers are kept, and sharing a call.

`inference/caching.py` takes a request through it.
"""
