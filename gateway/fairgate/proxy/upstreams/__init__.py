"""The servers behind the gateway: how to call each, and whether it is well."""
