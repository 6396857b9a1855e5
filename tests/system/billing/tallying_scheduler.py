"""Loaded by a real vLLM: logs its own counts for each request, in the shape of `/sim/tallies`."""

import json
import os
import time
from pathlib import Path

from fairgate_scheduler import FairgateScheduler


class TallyingScheduler:
    def __new__(cls, *args, **kwargs):
        scheduler = FairgateScheduler(*args, **kwargs)
        free, update = scheduler._free_request, scheduler._update_after_schedule
        reached = {}  # the most tokens that each request has had computed

        def update_and_note(output):
            update(output)
            for name in output.num_scheduled_tokens:
                computed = scheduler.requests[name].num_computed_tokens
                reached[name] = max(reached.get(name, 0), computed)

        def log_and_free(request, *args, **kwargs):
            with Path(os.environ["TALLIES"]).open("a") as log:
                print(json.dumps(_tally(request, reached.pop(request.request_id, 0))), file=log)
            return free(request, *args, **kwargs)

        scheduler._free_request = log_and_free
        scheduler._update_after_schedule = update_and_note
        return scheduler


def _tally(request, computed):
    prompt, written = request.num_prompt_tokens, request.num_output_tokens
    return {
        "id": request.request_id,
        "salt": request.cache_salt,
        "prompt_end": request.prompt_token_ids[-24:],
        "read": prompt if written else min(computed, prompt),
        "written": written,
        "pauses": request.num_preemptions,
        "finished": request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"),
        "ended": time.time(),
    }
