"""One request, translated for one upstream, and the way back for its answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from fairgate.wire.errors import invalid
from fairgate.wire.json import Object
from fairgate.wire.rewrite import MAX_DROPPED
from fairgate.wire.translate import failures
from fairgate.wire.translate.assembly import FOLDERS
from fairgate.wire.translate.clients.base import Encoder, Heading
from fairgate.wire.translate.clients.chat import (
    ChatEncoder,
    CompletionsEncoder,
    read_chat,
    read_completions,
)
from fairgate.wire.translate.clients.messages import MessagesEncoder, read_messages
from fairgate.wire.translate.clients.responses import needs_chat, read_responses
from fairgate.wire.translate.clients.responses_events import ResponsesEncoder
from fairgate.wire.translate.embeddings import Embeddings
from fairgate.wire.translate.events import as_members
from fairgate.wire.translate.neutral import Prompt
from fairgate.wire.translate.nodes import Node
from fairgate.wire.translate.providers import anthropic, gemini, ollama, openai
from fairgate.wire.translate.providers.anthropic import AnthropicDecoder
from fairgate.wire.translate.providers.base import Decoder, Request, Target
from fairgate.wire.translate.providers.gemini import GeminiDecoder
from fairgate.wire.translate.providers.openai import OpenAIDecoder
from fairgate.wire.translate.seals import digest
from fairgate.wire.translate.stream import Relay, Stream
from fairgate.wire.translate.turns import arranged, split_billing_line
from fairgate.wire.usage import Usage

_CLIENTS: dict[str, tuple[Callable[[Node], Prompt], type[Encoder]]] = {
    "chat": (read_chat, ChatEncoder),
    "completions": (read_completions, CompletionsEncoder),
    "messages": (read_messages, MessagesEncoder),
    "responses": (read_responses, ResponsesEncoder),
}
_PROVIDERS: dict[str, tuple[Callable[[Prompt, Target, bool], Request], type[Decoder]]] = {
    "vllm": (openai.request, OpenAIDecoder),
    "openai": (openai.request, OpenAIDecoder),
    "anthropic": (anthropic.request, AnthropicDecoder),
    "gemini": (gemini.request, GeminiDecoder),
    "ollama": (ollama.request, ollama.OllamaDecoder),
}
_NATIVE = {
    "openai": ("chat", "completions", "embeddings", "responses"),
    "anthropic": ("messages", "count_tokens"),
}
APIS = frozenset((*_CLIENTS, "embeddings", "count_tokens"))


def is_native(api: str, target: Target, fields: Object) -> bool:
    """Whether the upstream takes the request in the client's own API."""
    if api == "responses" and api in target.drop:
        return False  # many servers copy only the chat API
    if target.kind == "vllm":
        return api != "responses" or not needs_chat(fields)
    return api in _NATIVE.get(target.kind, ())


class Plan(ABC):
    def __init__(self, api: str, request: Request, dropped: list[str]) -> None:
        self.api = api
        self.path = request.path
        self.headers = request.headers
        self.body = request.body
        self.dropped = [name[:64] for name in list(dict.fromkeys(dropped))[:MAX_DROPPED]]

    def answer(self, body: bytes, heading: Heading, prompt_estimate: int) -> tuple[Object, Usage]:
        """The client's whole answer from the provider's. Raises `Fault`."""
        with failures.translating(self.api):
            answer, usage = self._answer(body, heading, prompt_estimate)
            return as_members(answer), usage

    def stream(
        self, heading: Heading, prompt_estimate: int, max_bytes: int, *, wants_usage: bool
    ) -> Stream:
        raise TypeError(f"{self.api} does not stream")

    @abstractmethod
    def _answer(self, body: bytes, heading: Heading, estimate: int) -> tuple[Object, Usage]: ...


def plan(api: str, fields: Object, target: Target) -> Plan:
    """Leaves `fields` as they are. Raises `ApiError` for what is malformed or has no match."""
    if api == "embeddings":
        return _EmbeddingsPlan(Node(fields), target)
    return _TextPlan(api, Node(fields), target)


class _EmbeddingsPlan(Plan):
    def __init__(self, request: Node, target: Target) -> None:
        self._embeddings = Embeddings(request, target)
        super().__init__("embeddings", self._embeddings.request, request.unread())

    def _answer(self, body: bytes, heading: Heading, estimate: int) -> tuple[Object, Usage]:
        return self._embeddings.answer(body, heading.model, estimate)


class _TextPlan(Plan):
    def __init__(self, api: str, request: Node, target: Target) -> None:
        read, self._encoder = _CLIENTS[api]
        write, self._decoder = _PROVIDERS[target.kind]
        self._issuer = digest(target.issuer)
        prompt = read(request)
        if prompt.choice == "required" and not prompt.tools:
            raise invalid("tool_choice", "'tool_choice' requires a call, but there are no 'tools'.")
        _apply_rules(prompt, target)
        split_billing_line(prompt.turns, keep=target.kind == "anthropic")
        plain_ids = target.kind in ("anthropic", "openai")
        prompt.turns = arranged(prompt.turns, self._issuer, plain_ids=plain_ids)
        translated = write(prompt, target, bool(request.get("stream", bool)))
        self._tools, self._thinking = prompt.tools, bool(prompt.thinking)
        super().__init__(api, translated, request.unread() + prompt.dropped)

    def stream(
        self, heading: Heading, prompt_estimate: int, max_bytes: int, *, wants_usage: bool
    ) -> Stream:
        relay = self._relay(heading, prompt_estimate)
        return Stream(self.api, relay, max_bytes, wants_usage=wants_usage)

    def _answer(self, body: bytes, heading: Heading, estimate: int) -> tuple[Object, Usage]:
        # By way of the events, so that a whole answer cannot differ from a streamed one.
        relay, folder = self._relay(heading, estimate), FOLDERS[self.api]()
        for event in relay.write(relay.decoder.whole(body)):
            folder.add(event)
        for event in relay.close():
            folder.add(event)
        return folder.answer(relay.usage()), relay.usage()

    def _relay(self, heading: Heading, estimate: int) -> Relay:
        encoder = self._encoder(heading, self._tools, thinking=self._thinking)
        return Relay(self._decoder(self._issuer), encoder, heading.request_id, estimate)


def _apply_rules(prompt: Prompt, target: Target) -> None:
    drop = target.drop
    prompt.dropped += [name for name in prompt.options if name in drop]
    prompt.options = {name: value for name, value in prompt.options.items() if name not in drop}
    if "reasoning" in drop and (prompt.thinking is not None or prompt.effort):
        prompt.thinking = prompt.effort = prompt.budget = None
        prompt.dropped.append("reasoning")
    if "parallel_tool_calls" in drop and prompt.parallel is not None:
        prompt.parallel = None
        prompt.dropped.append("parallel_tool_calls")
    if "system_turns" in drop:
        opening = True
        for turn in prompt.turns:
            opening &= turn.role == "system"
            turn.role = "user" if turn.role == "system" and not opening else turn.role
    if prompt.max_tokens and target.max_tokens:
        prompt.max_tokens = min(prompt.max_tokens, target.max_tokens)
