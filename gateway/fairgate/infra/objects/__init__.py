"""Buckets: S3 and folders. The exporter sidecar writes to them, and the verifier reads them."""

from fairgate.infra.objects.bucket import Bucket, BucketError, Lock, Version, first_version
from fairgate.infra.objects.opening import open_bucket, open_location, read_keys

__all__ = [
    "Bucket",
    "BucketError",
    "Lock",
    "Version",
    "first_version",
    "open_bucket",
    "open_location",
    "read_keys",
]
