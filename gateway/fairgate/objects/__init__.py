"""Buckets and folders of exported objects. Only the exporter and the verifier open them."""
