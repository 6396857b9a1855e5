"""Client codecs: a request in, and the events of its answer out."""
