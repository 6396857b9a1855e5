"""The inputs of rerank and detokenize, which are not prompts in the other routes' sense."""

import msgspec
from msgspec import Raw, Struct

from fairgate.wire.errors import invalid
from fairgate.wire.json import Object
from fairgate.wire.media import MediaRules
from fairgate.wire.usage import Count, Usage


def check_pairs(fields: Object, media: MediaRules) -> int:
    """The engine makes a sequence of the query with each document."""
    documents = fields.get("documents")
    if not documents:
        raise invalid("documents", "'documents' is required and must not be empty.")
    fields["query"] = _scored(fields.get("query"), "query", media)
    documents = documents if isinstance(documents, list) else [documents]
    fields["documents"] = [_scored(each, "documents", media) for each in documents]
    return len(documents)


def repeated_bytes(fields: Object) -> int:
    """The engine reads a query of text once more for each further document."""
    query = fields.get("query")
    size = len(query.encode()) * (len(fields["documents"]) - 1) if isinstance(query, str) else 0
    return min(size, 2**31)  # as tokens, it must fit a record


def _scored(item: object, name: str, media: MediaRules) -> object:
    """Any other object could hold a text or a URL in a place that nothing checks."""
    match item:
        case str():
            return item
        case {"text": str(text), **rest} if not rest:
            return text  # as Cohere and Jina take it, and vLLM does not
        case {"content": list(parts), **rest} if not rest:
            media.apply(parts, name)
            return item
    kinds = 'a string, {"text": a string} or {"content": a list of parts}'
    subject = "'query'" if name == "query" else "Each of 'documents'"
    raise invalid(name, f"{subject} must be {kinds}.")


def check_tokens(fields: Object, media: MediaRules) -> int:
    tokens = fields.get("tokens")
    if not isinstance(tokens, list) or not set(map(type, tokens)) <= {int}:
        raise invalid("tokens", "'tokens' must be a list of token ids.")
    return 1


class _Counts(Struct, gc=False):
    prompt_tokens: Count | None = None
    total_tokens: Count | None = None


def rerank_usage(raw: Raw | None) -> Usage | None:
    try:
        counts = msgspec.json.decode(raw or b"", type=_Counts)
    except (msgspec.DecodeError, RecursionError):
        return None
    tokens = counts.prompt_tokens or counts.total_tokens
    return Usage(tokens) if tokens else None
