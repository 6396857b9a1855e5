"""The form in which a request and its answer cross from one API to another."""

from typing import Literal

from msgspec import Struct, field

from fairgate.wire.json import Object
from fairgate.wire.translate.seals import Seal
from fairgate.wire.translate.toolbox import Toolbox

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
Role = Literal["system", "user", "assistant"]


class Text(Struct):
    text: str
    cache_control: Object | None = None


class Media(Struct):
    kind: Literal["image", "document", "audio"]
    where: str  # its place in the client's request
    mime: str = ""
    data: str = ""  # base64; empty if there is a URL
    url: str = ""
    name: str = ""

    def as_url(self) -> str:
        return self.url or f"data:{self.mime};base64,{self.data}"


class Thought(Struct):
    text: str
    seal: Seal | None = None


class ToolCall(Struct):
    id: str
    name: str  # as the provider knows it
    arguments: Object
    seal: Seal | None = None


class ToolResult(Struct):
    id: str
    content: list[Text | Media]
    where: str
    is_error: bool = False
    name: str = ""  # of its call, once the turns are arranged

    def text(self) -> str:
        return joined(self.content)

    def report(self) -> str:
        """For APIs that cannot say that a tool has failed."""
        return f"Error: {self.text()}" if self.is_error else self.text()


Part = Text | Media | Thought | ToolCall | ToolResult


class Turn(Struct):
    role: Role
    parts: list[Part]


class Format(Struct):
    schema: Object | None = None  # None: any JSON object
    name: str = "answer"
    strict: bool | None = None


class Prompt(Struct):
    """Only what the caller set: None and absence mean the provider's default."""

    turns: list[Turn] = []
    tools: Toolbox = field(default_factory=Toolbox)
    choice: str | None = None  # auto, none or required
    forced: str | None = None  # with "required": the one tool to call
    parallel: bool | None = None
    options: Object = {}  # sampling and labels, under their chat names
    max_tokens: int | None = None
    format: Format | None = None
    thinking: bool | None = None
    adaptive: bool = False  # the model need not think
    effort: str | None = None
    budget: int | None = None
    dropped: list[str] = []


# An answer is a sequence of pieces, whether or not it was streamed. Pieces never interleave:
# `ArgumentsDelta` belong to the last `CallStart`, and `SignatureDelta` ends the thought before
# it, if any.


class TextDelta(Struct, gc=False):
    text: str


class ThoughtDelta(Struct, gc=False):
    text: str


class SignatureDelta(Struct, gc=False):
    seal: Seal


class CallStart(Struct, gc=False):
    id: str
    name: str
    seal: Seal | None = None


class ArgumentsDelta(Struct, gc=False):
    text: str


Piece = TextDelta | ThoughtDelta | SignatureDelta | CallStart | ArgumentsDelta


def joined(parts: list[Part] | list[Text | Media]) -> str:
    return "\n\n".join(part.text for part in parts if isinstance(part, Text))
