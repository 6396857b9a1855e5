"""The requests that are sent, each with the check that its answer must pass."""

import msgspec

from . import agent, answers

GREETING = [{"role": "user", "content": "Say hello."}]


class Whole:
    def __init__(self, body):
        self.body = body
        self._text = answers.receipt(len(body["messages"]), len(body.get("tools", ())))

    def accepts(self, payload, model):
        answer = msgspec.json.decode(payload)
        return (
            answer["model"] == model
            and answer["choices"][0]["message"]["content"] == self._text
            and answer["usage"]["prompt_tokens"] == answers.PROMPT_TOKENS
        )


class Streamed:
    def __init__(self, events):
        self.body = {
            "messages": [{"role": "user", "content": answers.SLOWLY}],
            "max_tokens": events,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        self._tokens = answers.tokens(events)

    def accepts(self, payload, model):
        *frames, done, rest = payload.split(b"\n\n")
        events = [msgspec.json.decode(f[5:]) for f in frames if f.startswith(b"data:")]
        texts = [choice["delta"].get("content") for e in events for choice in e["choices"]]
        return (
            (done, rest) == (b"data: [DONE]", b"")
            and [text for text in texts if text] == self._tokens
            and all(event["model"] == model for event in events)
            and events[-1]["usage"]["completion_tokens"] == len(self._tokens)
        )


SMALL = Whole({"messages": GREETING, "max_tokens": 16, "temperature": 0})
AGENT = Whole(agent.request())
