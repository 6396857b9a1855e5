"""The response cache. `lookup` takes a request through it, by its `keys`, to the `store`."""
