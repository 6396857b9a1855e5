"""Tools around the gateway: the simulator, probes, the eval gate, the demo and importers."""
