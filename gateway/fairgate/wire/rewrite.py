"""Turns a client's fields into a `Call`: what is refused, what is dropped and what passes.

vLLM coerces types ("yes" streams), so every field that the gateway reads is checked strictly.
"""

from collections.abc import Collection

from msgspec import Raw

from fairgate.wire.call import Call
from fairgate.wire.endpoints import Endpoint
from fairgate.wire.errors import ApiError, invalid
from fairgate.wire.inputs import repeated_bytes, unsupported
from fairgate.wire.json import Object, encode
from fairgate.wire.media import MediaRules
from fairgate.wire.prefix import may_be_unstable, with_prompt_first, with_stable_prefix
from fairgate.wire.usage import BYTES_PER_TOKEN
from fairgate.wire.whole import can_assemble

# An engine's own fields. Those that it may be given are each endpoint's `extras`.
_OF_ENGINES = (
    "priority request_id cache_salt kv_transfer_params ec_transfer_params vllm_xargs session_id "
    "use_beam_search best_of length_penalty ignore_eos min_tokens stream_interval prompt_logprobs "
    "chat_template chat_template_kwargs mm_processor_kwargs media_io_kwargs prompt_embeds "
    "documents previous_input_messages echo return_token_ids return_prompt_text "
    "return_tokens_as_token_ids enable_response_messages logits_processors structured_outputs "
    "guided_json guided_regex guided_choice guided_grammar guided_decoding_backend "
    "repetition_penalty min_p stop_token_ids"
)
# They keep something in the account that all tenants share, or read it.
_OF_THE_ACCOUNT = "store background conversation previous_response_id diagnostics data_sources"
# They let a client choose another model, or another way there, than the one that it pays for.
_OF_ROUTERS = (
    "models route provider preset fallbacks context_window_fallbacks api_base api_key base_url "
    "extra_body extra_headers extra_query stream stream_options"
)

# A provider may be sent fields that the gateway does not know, but never these.
NEVER_PASSED = frozenset(f"{_OF_ENGINES} {_OF_THE_ACCOUNT} {_OF_ROUTERS}".split())


MAX_SEQUENCES = 16_384
MAX_FIELDS = 8192
# Of the dropped fields' names, no more is kept than a response header could show.
MAX_DROPPED = 64
# The keys under which messages, blocks and items of all three APIs hold their long texts.
RAW_TEXTS = frozenset(("content", "text", "output"))

# Template variables can replace the template or its tokenizer's arguments; these are switches.
_TEMPLATE_SWITCHES = frozenset(
    (
        "enable_thinking",
        "thinking",
        "thinking_budget",
        "thinking_mode",
        "reasoning_effort",
        "clear_thinking",
        "preserve_thinking",
    )
)
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def model_name(fields: Object) -> str:
    name = fields.get("model")
    if not isinstance(name, str) or not name:
        raise invalid("model", "'model' is required and must be a string. See /v1/models.")
    return name


def rewrite(
    endpoint: Endpoint,
    fields: Object,
    extra_fields: Collection[str],
    media: MediaRules,
    *,
    wide: bool = False,
) -> Call:
    """Builds a `Call`, consuming `fields`. Raises `ApiError` for a request that is unsafe.

    A `wide` call keeps what only a provider of the same API takes.
    """
    if len(fields) > MAX_FIELDS:
        raise ApiError(400, "invalid_request", f"The request has more than {MAX_FIELDS} fields.")
    model = fields.pop("model")
    dropped: list[str] = []
    stream = endpoint.reader is not None and _flag(fields.pop("stream", None), "stream")
    usage = running_usage = False
    if stream and endpoint.usage_on_request:
        usage, running_usage = _usage_wishes(fields.pop("stream_options", None))
    if fields.get("use_beam_search") not in (None, False):
        # Some vLLM releases run a beam search at priority 0, whatever was asked.
        raise unsupported("use_beam_search", "Beam search is not available.")
    if endpoint.prepare is not None:
        endpoint.prepare(fields, dropped)

    extras, opted_in, unknown = {}, {}, {}
    all_public = endpoint.public.issuperset(fields)
    for name in () if all_public else [name for name in fields if name not in endpoint.public]:
        value = fields.pop(name)
        if name in extra_fields:
            opted_in[name] = value
        elif name not in endpoint.extras:
            if wide and name not in NEVER_PASSED:
                unknown[name] = value
            else:
                dropped.append(name)
        elif name == "chat_template_kwargs":
            extras[name] = _template_switches(value, extra_fields, dropped)
        else:
            extras[name] = value

    # First, so that media in a block that is dropped is not taken off the estimate.
    fields = with_prompt_first(fields | unknown) if wide else with_stable_prefix(fields)
    choices = _choices(fields.get("n", opted_in.get("n")))
    check = endpoint.check_input
    sequences = choices * (check(fields, media) if check else _prompts(endpoint, fields, media))
    if sequences > MAX_SEQUENCES:
        message = f"The request makes {sequences} sequences; the limit is {MAX_SEQUENCES}."
        raise ApiError(400, "too_many_sequences", message)
    if stream:
        fields["stream"] = True
    public = encode(fields)
    text_bytes = len(public) - media.inline_bytes + (repeated_bytes(fields) if check else 0)
    return Call(
        model=model,
        public=public,
        extras=extras and encoded(extras),
        opted_in=opted_in and encoded(opted_in),
        dropped=dropped and [name[:64] for name in list(dict.fromkeys(dropped))[:MAX_DROPPED]],
        stream=stream,
        wants_usage=usage,
        wants_running_usage=usage and running_usage,
        choices=choices,
        sequences=sequences,
        prompt_estimate=max(1, text_bytes // BYTES_PER_TOKEN),
        token_limit=_token_limit(fields, unknown),
        has_media=media.found,
        wide=wide and (bool(unknown) or may_be_unstable(public)),
        can_assemble=not stream and can_assemble(endpoint.name, fields, extras, opted_in),
    )


def encoded(fields: Object) -> Object:
    # They are kept while the request waits, and a decoded list is eight times its bytes.
    return {name: Raw(encode(value)) for name, value in fields.items()}


def _flag(value: object, name: str) -> bool:
    if value is not None and not isinstance(value, bool):
        raise invalid(name, f"'{name}' must be true or false.")
    return bool(value)


def _usage_wishes(options: object) -> list[bool]:
    if options is not None and not isinstance(options, dict):
        raise invalid("stream_options", "'stream_options' must be an object.")
    names = ("include_usage", "continuous_usage_stats")
    return [_flag((options or {}).get(name), f"stream_options.{name}") for name in names]


def _choices(n: object) -> int:
    if n is None:
        return 1
    if type(n) is not int or not 1 <= n <= MAX_SEQUENCES:
        raise invalid("n", f"'n' must be an integer from 1 to {MAX_SEQUENCES}.")
    return n


def _token_limit(fields: Object, unknown: Object) -> int:
    """Returns the largest token limit given, since engines differ in which name wins.

    Another API's name for it is `unknown` on this route, and limits nothing.
    """
    largest = 0
    for name in _TOKEN_LIMITS:
        if name in fields and name not in unknown and (limit := fields[name]) is not None:
            if type(limit) is not int or limit < 0:
                raise invalid(name, f"'{name}' must be a whole number.")
            largest = limit if limit > largest else largest
    return largest


def _prompts(endpoint: Endpoint, fields: Object, media: MediaRules) -> int:
    """Checks the prompt, and counts the sequences that the engine will make of it."""
    count = 0
    for name in endpoint.prompt_fields:
        prompt = fields.get(name)
        if prompt is None:
            continue
        if isinstance(prompt, list) and prompt:
            media.apply(prompt, name)
            count = max(count, _items(prompt, name, batched=endpoint.batched))
        elif isinstance(prompt, str) and name != "messages":
            count = max(count, 1)
        else:
            kinds = "a" if name == "messages" else "a string or a"
            raise invalid(name, f"'{name}' must be {kinds} list that is not empty.")
    if not count:
        name = endpoint.prompt_fields[0]
        raise invalid(name, f"'{name}' is required.")
    if "system" in fields:
        media.apply(fields["system"], "system")
    return count


def _items(prompt: list[object], name: str, *, batched: bool) -> int:
    kinds = set(map(type, prompt))
    if kinds == {dict} and name != "prompt":
        return 1  # one conversation
    if not batched:
        raise invalid(name, f"Every item of '{name}' must be an object.")
    if kinds == {int}:
        return 1  # one prompt, as token ids
    if kinds not in ({str}, {list}):
        raise invalid(name, f"'{name}' must hold only strings, only token ids or only lists.")
    return len(prompt)


def _template_switches(value: object, extra_fields: Collection[str], dropped: list[str]) -> Object:
    if value is not None and not isinstance(value, dict):
        raise invalid("chat_template_kwargs", "'chat_template_kwargs' must be an object.")
    if len(value or ()) > MAX_FIELDS:
        message = f"'chat_template_kwargs' has more than {MAX_FIELDS} fields."
        raise invalid("chat_template_kwargs", message)
    kept = {}
    for name, setting in (value or {}).items():
        path = f"chat_template_kwargs.{name}"
        is_switch = isinstance(setting, int) or (
            isinstance(setting, str) and len(setting) <= 32 and setting.isidentifier()
        )
        if (is_switch and name in _TEMPLATE_SWITCHES) or path in extra_fields:
            kept[name] = setting
        else:
            dropped.append(path)
    return kept
