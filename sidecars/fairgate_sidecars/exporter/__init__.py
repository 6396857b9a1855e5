"""Spools objects on disk and delivers them to buckets. It alone holds their credentials."""
