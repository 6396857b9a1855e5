"""The gateway's side of exports: objects that it hands to the exporter sidecar."""
