"""SCIM 2.0. The SCIM libraries are imported only by `service` and what that imports."""
