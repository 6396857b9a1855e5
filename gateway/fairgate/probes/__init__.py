"""Questions put to real engines: is each set up as the gateway needs, and how much does it hold?"""
