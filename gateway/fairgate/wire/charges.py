"""Keeps out of a request whatever a provider would charge for, and the model has no price for.

An option without which the request still gets its answer is dropped and named. A tool is refused,
since the model would answer as if it had used it.
"""

from collections.abc import Collection

from msgspec import Struct
from msgspec.json import decode
from msgspec.structs import replace

from fairgate.wire.errors import quoted
from fairgate.wire.inputs import unsupported
from fairgate.wire.json import Object, encode
from fairgate.wire.usage import STANDARD, Usage, tier_name

_TERMS = ("service_tier", "speed", "inference_geo")
_NO_DEARER = ("", STANDARD, "standard", "flex")
# They switch on searches, plug-ins or images, whose fees are in no token count.
_FEE_FIELDS = (
    "web_search_options",
    "search_parameters",  # xAI
    "search_settings",  # Groq
    "compound_custom",  # Groq
    "plugins",  # OpenRouter
    "image_config",  # OpenRouter
)
# The beginnings of the types of those tools that cost only their tokens.
_PLAIN_TOOLS = (
    *("function", "custom", "namespace", "apply_patch", "local_shell", "shell", "tool_search"),
    *("bash_", "text_editor_", "computer", "browser_toolset", "memory_", "web_fetch_"),
)


class Priced(Struct, frozen=True):
    """What a model has prices for, beyond its tokens at the standard tier."""

    tiers: frozenset[str]
    regions: frozenset[str]
    searches: bool
    long_cache: bool


class Terms(Struct, frozen=True, gc=False):
    """The tier and region that a provider was asked for."""

    tier: str
    region: str

    def complete(self, usage: Usage) -> Usage:
        """Fills in what the answer did not report, as one that was cut off may not."""
        return replace(usage, tier=usage.tier or self.tier, region=usage.region or self.region)


def keep_priced_terms(
    fields: Object, own: Object, priced: Priced, dropped: list[str]
) -> Terms | None:
    """Drops a tier that may be dearer and has no price, and refuses such a region.

    `own` is the rest of the body, with what `extra_fields` lets through.
    """
    body = fields | own
    asked = {name: decode(encode(body[name])) for name in _TERMS if name in body}
    service_tier, speed, region = (str(asked.get(name) or "") for name in _TERMS)
    if region not in ("", "global", *priced.regions):
        # Dropping it would send the prompt where the client said that it must not go.
        message = f"The model has no price for the region {quoted(region)}."
        raise unsupported("inference_geo", f"{message} Its operator can add one to 'cost'.")
    tier = ""
    for field, name in (("service_tier", tier_name(service_tier)), ("speed", speed)):
        if name in priced.tiers and (field == "service_tier" or name == "fast"):
            tier = name
        elif name not in _NO_DEARER:
            fields.pop(field, None)
            own.pop(field, None)
            dropped.append(field)
    return Terms(tier, region) if tier or region else None


def keep_priced_services(
    fields: Object, priced: Priced, allowed: Collection[str], dropped: list[str]
) -> None:
    """Drops fields and refuses tools that have a fee. `allowed` is the model's `extra_fields`."""
    dropped += [name for name in _FEE_FIELDS if fields.pop(name, None) is not None]
    cache = fields.get("prompt_cache_options")
    if isinstance(cache, dict) and cache.get("ttl") not in (None, "30m") and not priced.long_cache:
        del cache["ttl"]
        dropped.append("prompt_cache_options.ttl")
    items = fields.get("input")
    for holder in (fields, *(items if isinstance(items, list) else ())):
        _check_tools(holder, priced, allowed)


def _check_tools(holder: object, priced: Priced, allowed: Collection[str]) -> None:
    tools = holder.get("tools") if isinstance(holder, dict) else None
    for tool in tools if isinstance(tools, list) else ():
        if not isinstance(tool, dict):
            continue
        _check_tools(tool, priced, allowed)
        kind, place = str(tool.get("type") or "custom"), tool.get("environment")
        in_container = isinstance(place, dict) and place.get("type") != "local"
        # Only Anthropic, whose types end in a date, reports its searches.
        is_search = kind.startswith("web_search_") and kind.removeprefix("web_search_").isdigit()
        is_plain = kind.startswith(_PLAIN_TOOLS) and not in_container
        if not (is_plain or (is_search and priced.searches) or f"tools.{kind}" in allowed):
            setting = "cost.per_search" if is_search else "extra_fields"
            message = (
                f"The provider charges for tools of type {quoted(kind)}, and the model has no "
                f"price for them. Its operator can allow them with '{setting}'."
            )
            raise unsupported("tools", message)
