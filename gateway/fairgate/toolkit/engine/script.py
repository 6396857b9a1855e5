"""What the engine will say. It is settled before the first token, from the request alone."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from fairgate.toolkit.engine.passages import PASSAGES
from fairgate.toolkit.engine.schema_example import example

TEXT = (
    "This answer comes from Fairgate's simulated engine. No model has read your prompt, "
    "but the request was queued, scheduled and counted like any other."
)
_WORDS = tuple(f" {word}" for word in TEXT.split())
_LENGTH_MARK = re.compile(r"\[tokens=([0-9]{1,9})\]")
_TEXT_MARK = re.compile(rf"\[text=({'|'.join(PASSAGES)})\]")
_JSON_TOKEN_CHARS = 4


@dataclass(frozen=True, slots=True)
class AnswerSpec:
    """What a request says about its answer."""

    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    schema: object = None  # asks for JSON instead of prose
    tool: str | None = None  # makes that JSON the arguments of a call


@dataclass(frozen=True, slots=True)
class Script:
    """One answer's tokens: `words`, repeated as needed, or a JSON text."""

    length: int
    finish_reason: Literal["stop", "length"] = "stop"
    json_text: str | None = None
    tool: str | None = None
    words: tuple[str, ...] = _WORDS

    def token(self, position: int) -> str:
        if self.json_text is None:
            word = self.words[position % len(self.words)]
            return word if position else word.lstrip()
        start = position * _JSON_TOKEN_CHARS
        return self.json_text[start : start + _JSON_TOKEN_CHARS] or " "  # padding keeps it valid

    @property
    def output(self) -> str:
        return "".join(map(self.token, range(self.length)))

    @property
    def completes_call(self) -> bool:
        return self.tool is not None and self.finish_reason == "stop"

    @property
    def content(self) -> str:
        """The text of an unstreamed answer. vLLM hands back a call that was cut short as text."""
        if self.tool is None:
            return self.output
        if self.completes_call:
            return ""
        return f'<tool_call>\n{{"name": {json.dumps(self.tool)}, "arguments": {self.output}'


def write_script(spec: AnswerSpec, prompt: list[str], room: int) -> Script:
    """Settles an answer. `room` is what the prompt has left of the context, in tokens."""
    text = "".join(prompt)
    marks, passages = _LENGTH_MARK.findall(text), _TEXT_MARK.findall(text)
    words = PASSAGES[passages[-1]] if passages else _WORDS
    asked = max(1, int(marks[-1])) if marks else 0
    if spec.schema is None:
        json_text, length = None, asked or len(words)
    else:
        json_text = json.dumps(_json_answer(spec))
        length = max(asked, -(-len(json_text) // _JSON_TOKEN_CHARS))
    length = max(length, spec.min_tokens)
    limit = min(room, spec.max_tokens or room)
    if spec.ignore_eos or length >= limit:
        return Script(limit, "length", json_text, spec.tool, words)
    return Script(length, "stop", json_text, spec.tool, words)


def _json_answer(spec: AnswerSpec) -> object:
    value = example(spec.schema)
    return {} if spec.tool is not None and not isinstance(value, dict) else value
