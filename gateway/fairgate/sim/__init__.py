"""Stand-ins for a GPU cluster, so that the gateway can be tried and tested without one."""
