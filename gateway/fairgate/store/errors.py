"""What the drivers' many exceptions become."""


class StoreError(Exception):
    """The store failed or was too slow. The message holds no secret and may be shown."""


class DataRejected(StoreError):
    """The store works but refuses these values, so sending them again cannot help."""


class NoSuchTable(StoreError):
    """A query names a table that does not exist."""


class TableBusy(StoreError):
    """PostgreSQL gave up waiting for a lock."""
