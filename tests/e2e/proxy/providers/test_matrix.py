"""Each client API on each kind of upstream, through the vendors' SDKs."""

import pytest

from tests.e2e.proxy.providers.site import APIS, counts, reported
from tests.support.providers import ANSWER, ARGUMENTS, FAKES, PREAMBLE, VECTOR, talk

REQUIRED = {"chat": "required", "messages": {"type": "any"}, "responses": "required"}
STOPPED = {"chat": "tool_calls", "messages": "tool_use", "responses": "completed"}


def stop_of(answer):
    return (answer.get("choices") or [{}])[0].get("finish_reason") or answer.get(
        "stop_reason", answer.get("status")
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["vllm", *FAKES])
@pytest.mark.parametrize("api", APIS)
def test_a_tool_conversation(site, api, kind, stream):
    site.sdks.use(key := site.gateway.new_key())
    fields = talk.opening(api) | {"model": kind}
    if api == "chat":  # the SDK's stream helper takes only strict tools
        fields["tools"] = [
            {**t, "function": t["function"] | {"strict": True}} for t in fields["tools"]
        ]
    forced = {"tool_choice": REQUIRED[api]} if kind == "vllm" else {}
    first = site.sdks.turn(api, fields | forced, stream)
    second = site.sdks.turn(api, talk.continued(api, fields, first), stream)

    calls = talk.calls_of(api, first)
    assert (first["model"], second["model"], stop_of(first)) == (kind, kind, STOPPED[api])
    assert len({call_id for call_id, _, _ in calls}) == len(calls) > 0
    assert {name for _, name, _ in calls} == {"weather"}
    assert not talk.calls_of(api, second)
    row, told = site.gateway.spent_by(key, 2), [reported(api, each) for each in (first, second)]
    assert (counts(row), row["estimated"]) == (tuple(map(sum, zip(*told, strict=True))), 0)
    if kind == "vllm":
        assert "simulated engine" in talk.texts_of(api, second)[0]
        assert told[1][0] > told[0][0] > 0
        return
    usage = FAKES[kind].usage
    assert [arguments for _, _, arguments in calls] == ARGUMENTS
    assert [talk.texts_of(api, each)[0] for each in (first, second)] == [PREAMBLE, ANSWER]
    assert told == [(usage.prompt, usage.completion, usage.cached)] * 2
    fresh = usage.prompt - usage.cached - usage.cache_write
    each = fresh + usage.cached * 0.1 + usage.cache_write * 2 + usage.completion * 10
    assert float(row["usd"]) == pytest.approx(2 * each / 1e6, abs=1e-12)


@pytest.mark.parametrize("model", ["anthropic", "chain"])
@pytest.mark.parametrize("api", ["messages", "responses"])
def test_a_signed_thought_without_text_comes_back(site, monkeypatch, api, model):
    monkeypatch.setattr(claude := site.fakes["anthropic"], "thought", "")
    site.sdks.use(site.gateway.new_key())
    fields = talk.opening(api) | {"model": model}
    site.sdks.turn(api, talk.continued(api, fields, site.sdks.turn(api, fields, True)), True)
    thought = {"type": "thinking", "thinking": "", "signature": claude.sign("")}
    assert claude.seen[1].json()["messages"][1]["content"][0] == thought


@pytest.mark.parametrize("kind", ["openai", "gemini", "ollama"])
def test_embeddings(site, kind):
    site.sdks.use(site.gateway.new_key())
    answer = site.sdks.openai.embeddings.create(model=kind, input=["a", "b"])
    assert (answer.model, [each.embedding for each in answer.data]) == (kind, [VECTOR] * 2)


@pytest.mark.parametrize("kind", FAKES)
def test_completions_and_counting_tokens(site, kind):
    site.sdks.use(site.gateway.new_key())
    assert site.sdks.openai.completions.create(model=kind, prompt="Hi").choices[0].text == ANSWER
    messages = [{"role": "user", "content": "word " * 40}]
    counted = site.sdks.anthropic.messages.count_tokens(model=kind, messages=messages)
    exact = kind == "anthropic"
    assert (counted.input_tokens, len(site.fakes[kind].seen)) == ((100, 2) if exact else (54, 1))
