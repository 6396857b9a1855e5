class BenchFailure(Exception):
    """The run cannot give honest figures: a target did not start, or answered wrongly."""
