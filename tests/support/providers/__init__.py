"""Fake hosted providers on loopback, as strict as their vendors say that they are.

    with FakeGemini(key="k") as fake:      # fake.url, fake.seen, fake.will(...), fake.reset()

Offered tools, a fake thinks (`THOUGHT`), says `PREAMBLE` and calls the first tool once for each
of `ARGUMENTS`, or makes the calls in `fake.calls`. Given the results, or no tools, it says
`ANSWER`. Every answer reports `fake.usage`. Each fake signs with a secret of its own.
"""

from tests.support.providers.anthropic import FakeAnthropic
from tests.support.providers.base import ANSWER, ARGUMENTS, PREAMBLE, THOUGHT, VECTOR
from tests.support.providers.gemini import FakeGemini
from tests.support.providers.ollama import FakeOllama
from tests.support.providers.openai import FakeOpenAI

FAKES = {fake.kind: fake for fake in (FakeOpenAI, FakeAnthropic, FakeGemini, FakeOllama)}

__all__ = [
    "ANSWER",
    "ARGUMENTS",
    "FAKES",
    "PREAMBLE",
    "THOUGHT",
    "VECTOR",
    "FakeAnthropic",
    "FakeGemini",
    "FakeOllama",
    "FakeOpenAI",
]
