"""The translation layer between a client's SDK and a fake, with no socket in between."""

import json

import anthropic
import openai

from fairgate.wire import translate
from fairgate.wire.json import encode
from fairgate.wire.sse import frame
from fairgate.wire.translate.events import as_plain

HEADING = translate.Heading("public-name", "req1", 1_800_000_000)
ESTIMATE = 7
MAX_BYTES = 1 << 20
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def target(kind, **rules):
    return translate.Target(kind, "m", **{"issuer": f"issuer-{kind}"} | rules)


def hello(api, **fields):
    messages = {"messages": [{"role": "user", "content": "Hi"}]}
    prompt = {
        "chat": messages,
        "messages": messages | {"max_tokens": 4096},
        "responses": {"input": "Hi"},
        "completions": {"prompt": "Hi"},
        "embeddings": {"input": ["a", "b"]},
    }
    return {"model": "public-name", **prompt[api], **fields}


def tool(api, name="weather", schema=SCHEMA):
    return {
        "chat": {"type": "function", "function": {"name": name, "parameters": schema}},
        "messages": {"name": name, "input_schema": schema},
        "responses": {"type": "function", "name": name, "parameters": schema},
    }[api]


def send(fake, made):
    keys = {
        "authorization": f"Bearer {fake.key}",
        "x-api-key": fake.key,
        "x-goog-api-key": fake.key,
    }
    return fake.respond(made.path, made.headers | keys, encode(made.body))


def accepted(fake, api, fields, **rules):
    """The plan of a request that the fake takes."""
    made = translate.plan(api, fields, target(fake.kind, **rules))
    reply = send(fake, made)
    assert reply.status == 200, reply.body
    return made


def open_stream(made, max_bytes=MAX_BYTES, wants_usage=True):
    return made.stream(HEADING, ESTIMATE, max_bytes, wants_usage=wants_usage)


def read_all(stream, pieces):
    events = [event for piece in pieces for event in stream.feed(piece)]
    return [*events, *stream.end()]


def plain(events):
    return [as_plain(members) for _, members in events]


def exchange(fake, api, fields, **rules):
    """The client's whole answer, assembled if it streams; the usage; and the events."""
    made = translate.plan(api, fields, target(fake.kind, **rules))
    reply = send(fake, made)
    assert reply.status == 200, reply.body
    if not fields.get("stream"):
        answer, usage = made.answer(reply.body, HEADING, ESTIMATE)
        return as_plain(answer), usage, []
    stream = open_stream(made)
    events = read_all(stream, reply.pieces)
    assert stream.finished
    return assembled(api, events, stream.usage()), stream.usage(), events


def assembled(api, events, usage):
    assembler = translate.Assembler(api)
    for event in events:
        assembler.add(event)
    answer = assembler.answer(usage)
    return answer and as_plain(answer)


class Clients:
    """The vendors' SDKs, validating strictly. `serve(api, fields)` gives an answer or events."""

    def __init__(self):
        self.serve = None
        self.openai = self._client(openai, openai.OpenAI, "/v1")
        self.anthropic = self._client(anthropic, anthropic.Anthropic, "")

    def _client(self, sdk, kind, suffix):
        http = getattr(sdk._base_client, "httpx2", None) or sdk._base_client.httpx

        def handle(request):
            api = request.url.path.split("/")[2]
            result = self.serve(api, json.loads(request.content))
            if isinstance(result, dict):
                return http.Response(200, json=result)
            body = b"".join(frame(name, encode(members)) for name, members in result)
            return http.Response(200, content=body, headers={"content-type": "text/event-stream"})

        return kind(
            api_key="unused",
            base_url=f"http://127.0.0.1{suffix}",
            max_retries=0,
            http_client=http.Client(transport=http.MockTransport(handle), trust_env=False),
            _strict_response_validation=True,
        )

    def ask(self, api, fields, stream):
        """What the SDK makes of the answer, through its accumulator if it is streamed."""
        if api == "messages":
            messages = self.anthropic.messages
            if not stream:
                return messages.create(**fields)
            with messages.stream(**fields) as events:
                return events.get_final_message()
        route = self.openai.responses if api == "responses" else self.openai.chat.completions
        if not stream:
            return route.create(**fields)
        with route.stream(**fields) as events:
            return (
                events.get_final_response() if api == "responses" else events.get_final_completion()
            )


def opening(api, name="weather"):
    """The first turn of a tool conversation with reasoning."""
    reasoning = {
        "chat": {"reasoning_effort": "high"},
        "messages": {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}},
        "responses": {"reasoning": {"effort": "high"}},
    }
    return hello(api, tools=[tool(api, name)], **reasoning[api])


def calls_of(api, answer):
    """(id, name, arguments) of each call."""
    if api == "messages":
        return [(b["id"], b["name"], b["input"]) for b in answer["content"] if "input" in b]
    if api == "responses":
        calls = [(i["call_id"], i) for i in answer["output"] if i["type"] == "function_call"]
    else:
        made = answer["choices"][0]["message"].get("tool_calls") or ()
        calls = [(call["id"], call["function"]) for call in made]
    return [(call_id, call["name"], json.loads(call["arguments"])) for call_id, call in calls]


def texts_of(api, answer):
    """What it said and what it thought."""
    if api == "chat":
        message = answer["choices"][0]["message"]
        return message.get("content") or "", message.get("reasoning_content") or ""
    if api == "messages":
        blocks = answer["content"]
        return tuple("".join(b.get(name, "") for b in blocks) for name in ("text", "thinking"))
    return tuple(
        "".join(part["text"] for item in answer["output"] for part in item.get(name) or ())
        for name in ("content", "summary")
    )


def continued(api, fields, answer):
    """The next request: the answer goes back as it came, with a result for each call."""
    ids = [call_id for call_id, _, _ in calls_of(api, answer)]
    if api == "responses":
        results = [{"type": "function_call_output", "call_id": n, "output": "sun"} for n in ids]
        return fields | {"input": [{"role": "user", "content": "Hi"}, *answer["output"], *results]}
    if api == "chat":
        results = [{"role": "tool", "tool_call_id": n, "content": "sun"} for n in ids]
        turns = [answer["choices"][0]["message"], *results]
    else:
        results = [{"type": "tool_result", "tool_use_id": n, "content": "sun"} for n in ids]
        turns = [
            {"role": "assistant", "content": answer["content"]},
            {"role": "user", "content": results},
        ]
    return fields | {"messages": [*fields["messages"], *turns]}
