"""Loaded by a real vLLM: logs its own counts for each request, in the shape of `/sim/tallies`."""

import json
import os
import time
from pathlib import Path

from fairgate_scheduler import FairgateScheduler


class TallyingScheduler:
    def __new__(cls, *args, **kwargs):
        scheduler = FairgateScheduler(*args, **kwargs)
        free = scheduler._free_request

        def log_and_free(request, *args, **kwargs):
            with Path(os.environ["TALLIES"]).open("a") as log:
                print(json.dumps(_tally(request)), file=log)
            return free(request, *args, **kwargs)

        scheduler._free_request = log_and_free
        return scheduler


def _tally(request):
    prompt, written = request.num_prompt_tokens, request.num_output_tokens
    return {
        "id": request.request_id,
        "salt": request.cache_salt,
        "prompt_end": request.prompt_token_ids[-24:],
        "read": prompt if written else min(request.num_computed_tokens, prompt),
        "written": written,
        "pauses": request.num_preemptions,
        "finished": request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"),
        "ended": time.time(),
    }
