"""The client API. `pipeline.py` tells the life of a request."""
