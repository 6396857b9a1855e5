"""Fair share, as a pure state machine: events and the time go in, decisions come out.

pool         interchangeable engines that sustain `capacity` sequences at once
reservation  the whole slots of a pool that an organisation's share guarantees it
grant        a request's right to run on an engine, within its reservation or borrowed
owner        a request within its reservation; any other is a borrower
hold         a freed reserved slot that is briefly kept from borrowers
"""
