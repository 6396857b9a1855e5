"""The admin API's handlers, and the console.

`wire.admin` declares the operations. `AdminRouter` serves each through the handler that is
registered for it, and authenticates and audits first, so no route can forget either.
"""
