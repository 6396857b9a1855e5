"""LiteLLM's guardrails and MCP servers."""

from fairgate.cli.importing.draft import ORG, Block, Draft, plain_name
from fairgate.cli.importing.providers import refuse_key_in
from fairgate.cli.importing.setting import Setting
from fairgate.config.values import is_confidential, parse_url

_TYPES = {
    "presidio": "pii",
    "hide-secrets": "hide_secrets",
    "hide_secrets": "hide_secrets",
    "detect_prompt_injection": "injection_patterns",
}
_STAGES = {"pre_call": "pre", "during_call": "pre", "post_call": "post"}
_ENTITIES = {
    "EMAIL_ADDRESS": "email",
    "PHONE_NUMBER": "phone",
    "CREDIT_CARD": "card",
    "IBAN_CODE": "iban",
    "IP_ADDRESS": "ip",
    "US_SSN": "ssn",
}


def add_guardrails(file: Setting, draft: Draft) -> None:
    for callback in file["litellm_settings"]["callbacks"].items():
        if kind := _TYPES.get(str(callback.value)):
            draft.guardrail(callback.text() or "", kind, callback).set(stages=["pre"])
    for entry in file["guardrails"].items():
        params = entry["litellm_params"]
        if (kind := _TYPES.get(params["guardrail"].text() or "")) is None:
            entry.refuse("Fairgate has no such guardrail, so its checks are not made")
            continue
        name = entry["guardrail_name"].text() or kind
        block = draft.guardrail(name, kind, entry, for_all=bool(params["default_on"].flag()))
        if "orgs" not in block.settings:
            entry.remark("applies only to keys that are made with it; a request cannot ask for it")
        stages = set()
        for mode in params["mode"].items():
            if stage := _STAGES.get(mode.text() or ""):
                stages.add(stage)
            else:
                mode.refuse("Fairgate checks before the call, or after it")
        if kind == "injection_patterns" or not stages:
            stages = {"pre"}
        block.set(stages=sorted(stages, reverse=True))
        if kind == "pii":
            _presidio(params, block)


def _presidio(params: Setting, block: Block) -> None:
    if "pre" in block.settings["stages"]:
        block.set(restore=params["output_parse_pii"].flag() or None)
    entities = params["pii_entities_config"]
    if not entities:
        return params["guardrail"].remark("names and places are found only with a spacy_model")
    # LiteLLM looks only for the entities that are listed.
    actions = dict.fromkeys([*_ENTITIES.values(), "nir"], "allow")
    for entity, setting in entities.members().items():
        if entity in ("PERSON", "LOCATION"):
            setting.refuse("needs a spacy_model")
        elif entity in _ENTITIES:
            blocks = (setting.text() or "").upper() == "BLOCK"
            actions[_ENTITIES[entity]] = "block" if blocks else "mask"
    block.set(actions=actions)


def add_tool_servers(servers: Setting, draft: Draft) -> None:
    for name, entry in servers.members().items():
        try:
            url, has_token = _reach(entry)
        except ValueError as error:
            entry.refuse(str(error))
            continue
        label = plain_name(name, draft.named("mcp_server"))
        token = entry["auth_value"] or entry["authentication_token"]
        block = draft.add("mcp_server", label, entry.path)
        block.set(url=url, token_file=draft.secret(token, label) if has_token else None)
        for limit in (entry["allowed_tools"], entry["disallowed_tools"]):
            limit.refuse(f"name a team's tools with `fairgate teams tools set {ORG}`")
    if draft.named("mcp_server"):
        servers.remark("a team sees no tool until `fairgate teams tools set` allows it")


def _reach(entry: Setting) -> tuple[str, bool]:
    """The URL, and whether it takes a token. Raises ValueError."""
    transport, written = entry["transport"].text(), entry["url"].text() or ""
    if transport not in (None, "http") or entry["command"] or written.rstrip("/").endswith("/sse"):
        raise ValueError("Fairgate reaches tool servers over Streamable HTTP only")
    if entry["url"].variable:
        raise ValueError("a URL from the environment may hold a key; add this server by hand")
    url = parse_url(written)
    refuse_key_in(url)
    if "?" in url:
        raise ValueError("the URL must not have a query")
    if (auth := entry["auth_type"].text()) not in (None, "none", "bearer_token"):
        raise ValueError("Fairgate signs in to tool servers with a bearer token only")
    if auth == "bearer_token" and not is_confidential(url):
        raise ValueError("a token needs https; plain http is for loopback only")
    return url, auth == "bearer_token"
