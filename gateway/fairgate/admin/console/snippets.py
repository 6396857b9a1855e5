"""Lines to paste into a shell, for each kind of client."""

import json
from shlex import quote


def curl(url: str, key: str, model: str) -> str:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}]})
    return (
        f'curl {quote(url)}/v1/chat/completions -H "Authorization: Bearer {key}" \\\n'
        f"  -H 'Content-Type: application/json' -d {quote(body)}"
    )


def openai_sdk(url: str, key: str, model: str) -> str:
    program = (
        "import openai; print(openai.OpenAI().chat.completions.create(\n"
        f"    model={json.dumps(model)}, "
        'messages=[{"role": "user", "content": "Hello"}]).choices[0].message.content)'
    )
    return (
        f"OPENAI_BASE_URL={quote(url)}/v1 OPENAI_API_KEY={key} \\\n"
        f"  uv run --with openai python -c {quote(program)}"
    )


def claude_code(url: str, key: str, model: str) -> str:
    # It asks for a Haiku model by itself for small jobs, unless that name is set too.
    return (
        f"ANTHROPIC_BASE_URL={quote(url)} ANTHROPIC_AUTH_TOKEN={key} \\\n"
        f"  ANTHROPIC_MODEL={quote(model)} ANTHROPIC_DEFAULT_HAIKU_MODEL={quote(model)} claude"
    )


def codex(url: str, key: str, model: str) -> str:
    provider = (
        f'model_providers.fairgate={{name="Fairgate", base_url={json.dumps(f"{url}/v1")},'
        ' env_key="FAIRGATE_KEY", wire_api="responses"}'
    )
    return (
        f"FAIRGATE_KEY={key} \\\n"
        f"  codex -m {quote(model)} -c model_provider=fairgate \\\n"
        f"  -c {quote(provider)}"
    )


def all_clients(url: str, key: str, model: str) -> str:
    """Returns the lines for each kind of client. `key` may be a shell expression."""
    clients = {"curl": curl, "OpenAI SDK": openai_sdk, "Claude Code": claude_code}
    return "\n\n".join(f"# {name}\n{lines(url, key, model)}" for name, lines in clients.items())
