"""What the first run prints for a client to paste."""

from fairgate.console.snippets import claude_code, curl, openai_sdk


def all_clients(url: str, key: str, model: str) -> str:
    """`key` is a key, or a shell expression that gives one."""
    clients = {"curl": curl, "OpenAI SDK": openai_sdk, "Claude Code": claude_code}
    return "\n\n".join(f"# {name}\n{lines(url, key, model)}" for name, lines in clients.items())
