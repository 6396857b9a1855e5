"""The configuration: its schema, the HCL loader and secret references."""
