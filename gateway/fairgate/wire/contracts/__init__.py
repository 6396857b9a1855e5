"""The APIs of the sidecars, as structs. docs/sidecars.md has the rules that they share."""
