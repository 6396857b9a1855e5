"""The admin API's operations, each declared once.

An `Operation` and its request struct give the route, its OpenAPI entry, the command with its
options, the console's form and the row in the manual. `catalog` lists them all. The command line
imports this package for every `--help`, so it imports nothing but msgspec.
"""
