"""Provider codecs: a request out, and its answer in."""
