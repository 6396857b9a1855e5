"""The real agents, through the gateway."""

import pytest

from tests.support import tool_servers
from tests.support.agents import AGENTS, only_on_request
from tests.support.providers import ANSWER
from tests.system.agents.site import CODEX_MODEL, KINDS, sent

pytestmark = only_on_request
each_agent = pytest.mark.parametrize("name", AGENTS)
ADDRESS = "ada.lovelace@uni-example.fr"
TOKEN = "ghp_" + "wJ3kq9ZxT4mB7nV2cR8yL5dF1hS6aG0pE3uK"


@each_agent
@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_with_a_tool_call(site, name, kind):
    agent = site.agent(name)
    fake = site.upstream(kind, agent.writing("note.txt", "Zürich 😀"))
    assert agent.ask(kind, "Write the note.") == ANSWER
    assert (agent.folder / "note.txt").read_text() == "Zürich 😀"
    assert site.gateway.spent_by(site.key, 2)["prompt_tokens"] == 2 * fake.usage.prompt


@each_agent
@pytest.mark.parametrize("kind", KINDS)
def test_the_tool_gets_values_that_the_model_never_saw(site, name, kind):
    agent = site.agent(name, guardrails=["secrets", "pii"])
    # Numbers go by first appearance, and an agent's own prompt may hold an address.
    first = site.upstream(kind)
    prompt = f"Note <<{ADDRESS} {TOKEN}>> down."
    agent.ask(kind, prompt)
    masked = sent(first)[-1].partition("Note <<")[2].partition(">>")[0]
    fake = site.upstream(kind, agent.writing("note.txt", masked))
    assert agent.ask(kind, prompt) == ANSWER
    assert (agent.folder / "note.txt").read_text() == f"{ADDRESS} {TOKEN}"
    assert len(fake.seen) == 2
    assert not any(value in body for body in sent(fake) for value in (ADDRESS, TOKEN))


def test_codex_applies_a_patch_with_its_custom_tool(site):
    agent = site.agent("codex")
    patch = '*** Begin Patch\n*** Add File: note.txt\n+"é"\n*** End Patch\n'
    site.upstream("vllm", ("apply_patch", {"input": patch}))
    assert agent.ask(CODEX_MODEL, "Write the note.") == ANSWER
    assert (agent.folder / "note.txt").read_text() == '"é"\n'


@each_agent
@pytest.mark.parametrize("kind", ["vllm", "gemini"])
def test_a_tool_behind_mcp(site, name, kind):
    agent = site.agent(name)
    site.tools.tools = [tool_servers.listed("search", annotations={"readOnlyHint": True})]
    found = {"content": [{"type": "text", "text": "On shelf 42."}]}
    site.tools.on["tools/call"] = lambda request, _: tool_servers.answer(request, found)
    agent.connect_tools()
    # Claude Code loads a server's tools when the model asks for them.
    loading = [("ToolSearch", {"query": "docs search"})] if name == "claude" else []
    fake = site.upstream(kind, *loading, ("docs_search", {}))
    assert agent.ask(kind, "Find it.") == ANSWER
    assert "On shelf 42." in sent(fake)[-1]


@each_agent
@pytest.mark.parametrize("kind", ["vllm", "anthropic", "openai"])
def test_a_full_context_makes_it_compact(site, name, kind):
    agent = site.agent(name)
    fake = site.upstream(kind, agent.writing("note.txt", "an early detail"))
    agent.ask(kind, "Write the note.")
    agent.ask(kind, "Thanks.", again=True)
    assert "an early detail" in sent(fake)[-1]
    fake.text = "A summary of it all."
    fake.will("overflow")
    if name == "codex":  # it ends this turn, and compacts before the next
        with pytest.raises(AssertionError, match="context window"):
            agent.ask(kind, "Go on.", again=True)
    agent.ask(kind, "Go on.", again=True)
    assert "A summary of it all." in sent(fake)[-1]
    assert "an early detail" not in sent(fake)[-1]
