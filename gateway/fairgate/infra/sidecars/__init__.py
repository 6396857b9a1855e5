"""Running sidecars and calling them."""
