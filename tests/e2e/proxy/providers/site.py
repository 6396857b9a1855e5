"""A gateway in front of one fake of each provider, and the vendors' SDKs as its clients."""

import anthropic
import openai

from tests.support.providers import talk

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
APIS = list(PATHS)
HOSTED = ["openai", "anthropic", "gemini"]
PRICES = "input_per_mtok = 1\noutput_per_mtok = 10\ncached_per_mtok = 0.1\ncache_write_per_mtok = 2"


def provider_block(name, fake, settings="", upstream="", *, kind=None, prices=PRICES):
    """The fakes' key is the engines' too."""
    kind = kind or fake.kind
    hosted = "hosted = true" if kind == "openai" and "hosted" not in upstream else ""
    served = "" if name == "*" else 'upstream_model = "m"'
    return f"""
model "{name}" {{
  {served}
  key_file = "engine.key"
  {settings}
  cost {{\nunit = "usd"\n{prices}\n}}
  upstream "{kind}" {{\nkind = "{kind}"\nbase_url = "{fake.url}"\n{hosted}\n{upstream}\n}}
}}
"""


def allow(gateway, team, *models):
    response = gateway.admin.put(f"/admin/teams/{team}/models", json={"models": models})
    assert response.is_success, response.text


def ask(gateway, api, model, key=None, headers=None, **fields):
    return gateway.post(PATHS[api], talk.hello(api, model=model, **fields), key, headers)


def counts(row):
    return row["prompt_tokens"], row["completion_tokens"], row["cached_tokens"]


class Sdks(talk.Clients):
    def __init__(self, gateway):
        settings = {"api_key": "set by use", "max_retries": 0}
        self.openai = openai.OpenAI(base_url=f"{gateway.url}/v1", **settings)
        self.anthropic = anthropic.Anthropic(base_url=gateway.url, **settings)

    def use(self, key):
        self.openai.api_key = self.anthropic.api_key = key["key"]

    def turn(self, api, fields, stream):
        """The answer, as a client would send it back."""
        if api == "chat" and stream:
            fields = fields | {"stream_options": {"include_usage": True}}
        answer = self.ask(api, fields, stream).model_dump(exclude_unset=True, warnings=False)
        return _without_helpers(answer)


def _without_helpers(node):
    """The SDKs' stream helpers add members that no API takes back."""
    if isinstance(node, list):
        return [_without_helpers(item) for item in node]
    if not isinstance(node, dict):
        return node
    added = {"parsed", "parsed_arguments", "parsed_output"}
    added |= {"index"} if "function" in node else set()
    return {k: _without_helpers(v) for k, v in node.items() if k not in added and v is not None}


def reported(api, answer):
    """The whole prompt, the output and the cached part, as the client reads them."""
    usage = answer["usage"]
    if api == "messages":
        cached = usage.get("cache_read_input_tokens", 0)
        prompt = usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0)
        return prompt, usage["output_tokens"], cached
    prompt, output = ("prompt", "completion") if api == "chat" else ("input", "output")
    cached = usage.get(f"{prompt}_tokens_details", {}).get("cached_tokens", 0)
    return usage[f"{prompt}_tokens"], usage[f"{output}_tokens"], cached
