"""Fair share, as a pure state machine: events and the time go in, decisions come out.

pool         interchangeable upstreams that sustain `capacity` sequences at once
reservation  the whole slots of a pool that an organisation's share guarantees it
grant        a request's right to run, within its reservation or borrowed
"""
