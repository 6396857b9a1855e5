"""The servers behind the gateway: which one gets a request, and whether each is well."""
