"""What each request cost, kept safely and added up exactly.

A *record* describes one request. The *ledger* takes records and appends them to this process's
*journal*, a series of *segment* files. Segments are *replayed* into the store and then deleted.
The journal of a process that has died is an *orphan*, and is replayed in the same way.
The store adds each new record to daily *roll-ups*, which reports, statements and budgets read.
"""
