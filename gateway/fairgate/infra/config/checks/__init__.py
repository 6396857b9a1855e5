"""Rules that a field's type cannot state, a module for each topic.

`general.check` runs those that read nothing but the configuration.
"""
