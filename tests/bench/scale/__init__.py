"""Whether a request costs more with many keys, teams or waiters, or per byte when large."""
