"""A replay's results: `summary` has the figures, `table` words them, and `page` draws them."""
