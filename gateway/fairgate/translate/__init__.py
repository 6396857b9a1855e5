"""Translation between client APIs and providers, through one neutral form. No I/O, no clock.

`api` is an endpoint's name: chat, completions, embeddings, messages or responses. `fields` is the
decoded request after the media rules, with `stream` in it; nothing here changes it. Toward
Anthropic it should still have its cache markers and billing line, which others are spared here.

For each attempt, if not `is_native(api, target, fields)`:

    made = plan(api, fields, target)      # ApiError: a 400 that names what has no match
    POST made.path with made.headers, the upstream's key and encode(made.body)
    name made.dropped in the response
    heading = Heading(call.model, request_id, created)

    not 200:   raise fault(api, status, headers, body, now)    # .retryable, .wait, .overflow
    whole:     members, usage = made.answer(body, heading, call.prompt_estimate)
    streamed:  stream = made.stream(heading, call.prompt_estimate, max_bytes, wants_usage=...)
               events.extend(stream.feed(chunk))    # for each read
               events.extend(stream.end())          # when the body ends; Gemini finishes only here

A `Stream` has a reader's `started`, `finished` and `usage()`, and yields events in a reader's
form. It and `answer` raise only `Fault`. Ollama's stream is `application/x-ndjson`. `made.body`
is a dict, so vLLM's priority and salt can be added to it.

Native traffic also has uses for:

- `fault` and `stream_fault`, which word a context overflow as the client's API does.
- `apply_rules`, for a model's rules, and `refuse_stored` toward an account that tenants share.
- `marked_event` and `marked_answer`, on Messages and Responses answers of a model that has more
  than one issuer; and `unmarked` on every request that `has_marks`.

`count_tokens` that is not native is answered with `estimate_tokens`. A cache folds events with an
`Assembler`, keeps what is `reusable`, and streams it with `replay`. `/v1/chat` runs as chat:
`compact_request` first, and `CompactWriter` or `compact_answer` last.
"""

from fairgate.translate.agents import estimate_tokens
from fairgate.translate.assembly import Assembler, replay, reusable
from fairgate.translate.clients.base import Heading
from fairgate.translate.clients.responses import needs_chat
from fairgate.translate.compact import CompactWriter, compact_answer, compact_request
from fairgate.translate.failures import ProviderFault
from fairgate.translate.native import apply_rules, clamp, refuse_stored
from fairgate.translate.passthrough import has_marks, marked_answer, marked_event, unmarked
from fairgate.translate.plans import APIS, Plan, fault, is_native, plan, stream_fault
from fairgate.translate.providers.base import Target
from fairgate.translate.stream import Stream

__all__ = [
    "APIS",
    "Assembler",
    "CompactWriter",
    "Heading",
    "Plan",
    "ProviderFault",
    "Stream",
    "Target",
    "apply_rules",
    "clamp",
    "compact_answer",
    "compact_request",
    "estimate_tokens",
    "fault",
    "has_marks",
    "is_native",
    "marked_answer",
    "marked_event",
    "needs_chat",
    "plan",
    "refuse_stored",
    "replay",
    "reusable",
    "stream_fault",
    "unmarked",
]
