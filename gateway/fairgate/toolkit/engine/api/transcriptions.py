"""POST /v1/audio/transcriptions. It hears only how long a WAV file is."""

import io
import math
import wave
from collections.abc import AsyncIterator

from sanic import HTTPResponse

from fairgate.toolkit.engine.api.exchange import (
    DONE,
    Body,
    Exchange,
    InvalidBody,
    Json,
    Positive,
    Refusal,
    data_event,
)
from fairgate.toolkit.engine.api.sampling import counts, heading
from fairgate.toolkit.engine.job import Job
from fairgate.toolkit.engine.prompts import tokenize
from fairgate.toolkit.engine.script import AnswerSpec

_TOKENS_PER_SECOND = 100


class TranscriptionBody(Body, kw_only=True):
    language: str = "en"
    prompt: str = ""
    response_format: str = "json"
    max_completion_tokens: Positive | None = None
    stream: bool = False
    stream_include_usage: bool = False
    stream_continuous_usage_stats: bool = False


async def transcriptions(exchange: Exchange) -> HTTPResponse | None:
    request = exchange.request
    if not request.files or (file := request.files.get("file")) is None:
        raise InvalidBody("Object missing required field `file`")
    fields = {name: values[-1] for name, values in (request.form or {}).items()}
    body = exchange.check(fields, TranscriptionBody)
    if body.response_format not in ("json", "text", "verbose_json"):
        raise Refusal("response_format must be `text`, `json` or `verbose_json`.")
    if body.stream and body.response_format == "verbose_json":
        raise Refusal("verbose_json cannot be streamed.")
    seconds = _duration(file.body)
    prompt = [*tokenize(body.prompt), "<start>", "<language>", "<transcribe>", "<audio>"]
    # vLLM runs all audio at priority 0.
    job = exchange.job(body, [prompt], AnswerSpec(body.max_completion_tokens), 0)
    if not body.stream:
        return await exchange.answer(job, lambda: _whole(job, body, seconds))
    await exchange.stream(job, _events(job, body, seconds))
    return None


def _duration(data: bytes) -> float:
    try:
        with wave.open(io.BytesIO(data)) as audio:
            return float(audio.getnframes() / audio.getframerate())
    except (wave.Error, EOFError, ZeroDivisionError, RuntimeError):
        raise Refusal("Invalid or unsupported audio file.") from None


def _whole(job: Job, body: TranscriptionBody, seconds: float) -> Json:
    script = job.choices[0].script
    if body.response_format != "verbose_json":  # "text" too
        return {"text": script.output, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    segment = {
        **dict.fromkeys(("id", "seek"), 0),
        **dict.fromkeys(("start", "temperature", "avg_logprob", "compression_ratio"), 0.0),
        "end": seconds,
        "no_speech_prob": None,
        "text": script.output,
        "tokens": list(range(script.length)),
    }
    heard = {"duration": seconds, "language": body.language, "text": script.output}
    return heard | {"segments": [segment], "words": None}


async def _events(job: Job, body: TranscriptionBody, seconds: float) -> AsyncIterator[bytes]:
    head = heading(job, "transcribe", "transcription.chunk")
    prompt = job.usage().prompt + math.ceil(round(seconds * _TOKENS_PER_SECOND, 6))

    def chunk(choices: list[Json], written: int, *, counted: bool) -> bytes:
        usage = {"usage": counts(prompt, written)} if counted else {}
        return data_event({**head, "choices": choices, **usage})

    script = job.choices[0].script
    running = body.stream_include_usage and body.stream_continuous_usage_stats
    async for token in job.tokens():
        choice: Json = {"delta": {"content": token.text}}
        if token.last:
            choice |= {"finish_reason": script.finish_reason, "stop_reason": None}
        yield chunk([choice], token.number, counted=running)
    if body.stream_include_usage:
        yield chunk([], script.length, counted=True)
    yield DONE
