"""Whether and when a request may run. Whatever it is given is one lease, released on any exit."""
