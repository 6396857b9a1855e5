"""Who is calling, and what they may do.

Organisations hold teams, teams hold projects and virtual keys. A key's request has a `Caller`.
Users hold roles and admin tokens, and an admin request has a `Principal`.

The functions that change things keep the data consistent. Whether the actor may call them is
decided before, by `access`.
"""
