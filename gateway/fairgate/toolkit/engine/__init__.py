"""A simulated vLLM: its scheduler, and its HTTP API in front of it.

`scheduler`, `sequence`, `blocks` and `sharing` know no clock and do no I/O, so they also run in
virtual time. `runner` paces them in real time, and `api` speaks HTTP.

The gateway is tested against this package, so it shares no code with the gateway: a mistake
made in both would cancel out. With `--reclaim` it runs the rules of the scheduler class itself.
"""
