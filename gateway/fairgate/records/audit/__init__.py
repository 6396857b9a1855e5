"""The hash-chained log of what was done, and its verification."""
