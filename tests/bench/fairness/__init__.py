"""Whether shares hold, in virtual time. docs/simulation.md has the method and the figures."""
