"""POST /v1/completions"""

from typing import Any

from sanic import HTTPResponse

from fairgate.toolkit.engine.api.exchange import Exchange, Json, Positive, read_prompts
from fairgate.toolkit.engine.api.sampling import FINGERPRINT, SamplingBody, counts, heading, reply
from fairgate.toolkit.engine.job import Choice, Job, Token
from fairgate.toolkit.engine.script import AnswerSpec

_NULL_IN_CHOICE = dict.fromkeys(["logprobs", "stop_reason", "prompt_token_ids", "token_ids"])
_NULL_IN_WHOLE_CHOICE = dict.fromkeys(["prompt_logprobs", "routed_experts"])
_NULL_IN_DETAILS = dict.fromkeys(["created_cache_tokens", "multimodal_tokens"])
_NULL_IN_ANSWER = dict.fromkeys(
    ["service_tier", "kv_transfer_params", "ec_transfer_params", "metrics"]
)


class CompletionsBody(SamplingBody, kw_only=True):
    prompt: str | list[Any]
    max_tokens: Positive | None = 16


async def completions(exchange: Exchange) -> HTTPResponse | None:
    body = exchange.parse(CompletionsBody)
    prompts = read_prompts(body.prompt, "prompt")
    spec = AnswerSpec(body.max_tokens, body.min_tokens, body.ignore_eos, body.answer_schema())
    job = exchange.job(body, prompts, spec, exchange.priority(body.priority), body.n or 1)
    prompt_details = exchange.settings.prompt_details
    return await reply(
        exchange,
        body,
        job,
        whole=lambda: _whole(job, prompt_details),
        head=_head(job),
        chunks=_chunks,
        final_usage=lambda: _usage(job, prompt_details),
    )


def _head(job: Job) -> Json:
    return heading(job, "cmpl", "text_completion")


def _part(choice: Choice, text: str, last: bool) -> Json:
    reason = choice.script.finish_reason if last else None
    return {"index": choice.index, "text": text, "finish_reason": reason, **_NULL_IN_CHOICE}


def _chunks(token: Token) -> list[tuple[int, Json]]:
    return [(token.number, {"choices": [_part(token.choice, token.text, token.last)]})]


def _usage(job: Job, prompt_details: bool) -> Json:
    usage = job.usage()
    extra = {"prompt_tokens_details": {"cached_tokens": usage.cache_read}} if prompt_details else {}
    return counts(usage.prompt, usage.output) | extra


def _whole(job: Job, prompt_details: bool) -> Json:
    usage = _usage(job, prompt_details)
    details = usage.get("prompt_tokens_details")
    usage["prompt_tokens_details"] = details and details | _NULL_IN_DETAILS
    parts = [_part(each, each.script.output, True) | _NULL_IN_WHOLE_CHOICE for each in job.choices]
    return _head(job) | {
        "choices": parts,
        "system_fingerprint": FINGERPRINT,
        "usage": usage | {"completion_tokens_details": None},
        **_NULL_IN_ANSWER,
    }
