"""Works out the most tokens that a request can use, which is what it holds of its budgets."""

from fairgate.proxy.request import RequestState
from fairgate.proxy.upstreams.upstream import Upstream
from fairgate.wire.translate.providers.anthropic import DEFAULT_MAX_TOKENS
from fairgate.wire.usage import AUDIO_TOKENS_PER_SECOND, BYTES_PER_TOKEN

# What a server adds to each prompt: a chat template with its instructions for tools, or else marks.
CHAT_TEMPLATE_TOKENS = 1024
TEMPLATE_TOKENS = 64
# Clients state absurd limits to mean none, and such a hold would stop everyone else's requests.
LARGEST_WINDOW = 2**21
LEAST_AUDIO_BYTES_PER_SECOND = 750  # Opus at its lowest rate
TRANSCRIPT_TOKENS_PER_SECOND = 15  # Whisper writes at most 448 for 30 s


def most_tokens(state: RequestState, assumed: int) -> tuple[int, int]:
    """The most prompt and output tokens, on whichever of the model's upstreams it runs.

    `assumed` stands in for a context window that is not known.
    """
    call, generates = state.call, state.endpoint.reader is not None
    if call.upload:
        seconds = len(call.upload.data) // LEAST_AUDIO_BYTES_PER_SECOND + 1
        return seconds * AUDIO_TOKENS_PER_SECOND, seconds * TRANSCRIPT_TOKENS_PER_SECOND
    prompts = call.sequences // call.choices
    # Each byte can be a token, as digits are in many vocabularies.
    text = BYTES_PER_TOKEN * call.prompt_estimate
    text += prompts * (CHAT_TEMPLATE_TOKENS if generates else TEMPLATE_TOKENS)
    prompt = output = 0
    for upstream in state.model.route.values():
        room = prompts * upstream.context_window
        if call.has_media:  # its size says nothing: a small file can be a long document or film
            prompt = max(prompt, room or text + prompts * assumed)
        else:
            prompt = max(prompt, min(text, room or text))
        if generates:
            output = max(output, _longest_answer(upstream, call.token_limit, assumed))
    if not prompt:  # no upstream now, but one may come while the request waits
        prompt, output = text, (call.token_limit or assumed) if generates else 0
    return prompt, output * call.sequences


def _longest_answer(upstream: Upstream, stated: int, assumed: int) -> int:
    target, provider = upstream.target, upstream.provider
    longest = upstream.context_window * provider.windows_per_answer
    if stated and "max_tokens" not in target.drop and "max_output_tokens" not in target.drop:
        return min(stated, target.max_tokens or stated, longest or LARGEST_WINDOW)
    if provider.needs_max_tokens:
        return target.max_tokens or DEFAULT_MAX_TOKENS
    # The model's `max_tokens` is not sent in place of none, so an answer can be longer. But a
    # provider stops far short of a large window, where an engine writes on to its end.
    if not longest or (target.max_tokens and upstream.is_hosted):
        most = max(assumed, target.max_tokens)
        return min(most, longest or most)
    return longest
