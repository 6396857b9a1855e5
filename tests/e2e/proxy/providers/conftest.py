import contextlib
from types import SimpleNamespace

import pytest

from tests.e2e.conftest import Lab
from tests.e2e.proxy.providers.site import PRICES, Sdks, allow, provider_block
from tests.support.processes import ENGINE_KEY, model_block
from tests.support.providers import FAKES

SETTINGS = """
default_model = "ollama"
retry_backoff = "2ms"
retry_max_wait = "1s"
limits { max_response_bytes = 100000 }
health { breaker_failures = 0 }
"""
EXACT = (
    "input_per_mtok = 5\noutput_per_mtok = 25\ncached_per_mtok = 0.5\n"
    "cache_write_per_mtok = 6.25\ncache_write_1h_per_mtok = 10"
)
TIERED = f"""{PRICES}
audio_input_per_mtok = 40
audio_output_per_mtok = 80
per_search = 0.01
above {{\nprompt_tokens = 100000\ninput_per_mtok = 5\noutput_per_mtok = 50\n}}
tier "priority" {{\ninput_per_mtok = 2\noutput_per_mtok = 20\n}}
tier "fast" {{\ninput_per_mtok = 6\noutput_per_mtok = 60\n}}
region "us" {{ multiplier = 1.1 }}
"""


def _models(fakes, other_gemini, engine, scripted):
    claude, gpt = fakes["anthropic"], fakes["openai"]
    rules = 'drop = ["temperature", "reasoning"]\nmax_tokens = 2000\ncontext_window = 9000'
    media = 'media_hosts = ["media.example.org"]'
    return [
        *(provider_block(kind, fake) for kind, fake in fakes.items()),
        model_block("vllm", engine.url),
        model_block("engine", scripted.url, settings="max_tokens = 2000"),
        model_block("engine-first", scripted.url, settings=f'fallbacks = ["anthropic"]\n{media}'),
        provider_block("ruled", claude, f'{rules}\naliases = ["claude-haiku-*", "small"]'),
        provider_block("marked", claude, "cache_markers = true"),
        provider_block("chain", claude, 'fallbacks = ["gemini", "openai", "ollama"]'),
        provider_block("gemini-first", fakes["gemini"], 'fallbacks = ["other-gemini"]'),
        provider_block("other-gemini", other_gemini),
        provider_block("on-site", gpt, upstream="hosted = null"),
        provider_block("impatient", gpt, 'fallbacks = ["ollama"]', 'timeout = "100ms"'),
        provider_block("tiered-claude", claude, prices=TIERED),
        provider_block("tiered-gpt", gpt, prices=TIERED),
        provider_block("tiered-gemini", fakes["gemini"], prices=TIERED),
        provider_block("tiered-engine", scripted, kind="vllm", prices=TIERED),
        provider_block("chat-only", gpt, 'drop = ["responses"]'),
        provider_block("*", fakes["ollama"]),
        provider_block("raw-claude", scripted, kind="anthropic", prices=EXACT),
        provider_block("raw-ollama", scripted, kind="ollama"),
        provider_block("raw", scripted, kind="openai"),
        provider_block("billed", scripted, "", 'finish_within = "1s"', kind="openai"),
    ]


@pytest.fixture(scope="session")
def _site(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        lab = Lab(tmp_path_factory.mktemp("providers"), stack)
        fakes = {kind: stack.enter_context(fake(ENGINE_KEY)) for kind, fake in FAKES.items()}
        other = stack.enter_context(FAKES["gemini"](ENGINE_KEY))
        engine, scripted = lab.engine(), lab.scripted()
        models = _models(fakes, other, engine, scripted)
        gateway = lab.gateway(SETTINGS + "".join(models))
        allow(gateway, "a1", *(block.split('"')[1] for block in models))
        yield SimpleNamespace(
            gateway=gateway,
            fakes=fakes | {"other-gemini": other},
            engine=engine,
            scripted=scripted,
            sdks=Sdks(gateway),
        )


@pytest.fixture
def site(_site):
    """Team a1 may use every model. The other teams have no list."""
    for upstream in (*_site.fakes.values(), _site.scripted):
        upstream.reset()
    yield _site
    assert "Traceback" not in _site.gateway.output(), _site.gateway.output()
