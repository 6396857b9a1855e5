"""The sidecars. Each subpackage has a `service` module whose `serve(host)` adds its routes."""
