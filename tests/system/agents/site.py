"""A gateway for real agents, before one fake of each kind that makes the calls it is told to."""

import json
import re

from tests.e2e.proxy.providers.site import allow, provider_block
from tests.support import tool_servers
from tests.support.agents import AGENTS
from tests.support.processes import ENGINE_KEY
from tests.support.providers import FAKES, FakeAnthropic, FakeOpenAI
from tests.support.providers.base import whole

KINDS = ["vllm", *FAKES]
# Codex knows this name, and offers such a model other tools.
CODEX_MODEL = "gpt-5.5"
GUARDRAILS = """
guardrail "secrets" {
  type    = "hide_secrets"
  restore = true
}
guardrail "pii" {
  type    = "pii"
  restore = true
}
"""


class FakeVllm(FakeOpenAI):
    """All three APIs, without a vendor's strictness. test_on_vllm.py asks the real one."""

    kind = "vllm"

    def authenticate(self, headers):
        pass

    def get(self, path):
        return whole({})

    def post(self, path, headers, body):
        body = {name: body[name] for name in body if name in _UNDERSTOOD}
        body.get("stream_options", {}).pop("continuous_usage_stats", None)
        if "/messages" not in path:
            return super().post(path, headers, body)
        messages = FakeAnthropic()
        messages.sign = self.sign
        messages.plan_calls, messages.text = self.plan_calls, self.text
        return messages.post(path, headers, body | {"max_tokens": 1})


_UNDERSTOOD = ("model", "messages", "input", "tools", "stream", "stream_options")


class Site:
    def __init__(self, lab, stack):
        self._lab = lab
        self._fakes = {
            fake.kind: stack.enter_context(fake(ENGINE_KEY)) for fake in (FakeVllm, *FAKES.values())
        }
        self.tools = tool_servers.Puppet()
        stack.callback(self.tools.close)
        blocks = [provider_block(kind, fake) for kind, fake in self._fakes.items()]
        blocks.append(provider_block(CODEX_MODEL, self._fakes["vllm"]))
        blocks.append(tool_servers.server_block("docs", self.tools.url, tool_servers.MODERN))
        self.gateway = lab.gateway("".join(blocks) + GUARDRAILS)
        allow(self.gateway, "a1", *KINDS, CODEX_MODEL)
        tool_servers.allow(self.gateway, "a1", "docs.*")

    def agent(self, name, url=None, **key):
        self.key = self.gateway.new_key(**key)
        return AGENTS[name](self._lab, url or self.gateway.url, self.key["key"])

    def upstream(self, kind, *steps):
        """It makes one of these calls in each answer, and then has its last word.

        A step is a tool's name, or its ending, and the arguments.
        """
        fake, steps = self._fakes[kind], list(steps)
        fake.reset()

        def plan_calls(names, *, answered):
            if not (steps and names):
                return []
            ending, arguments = steps.pop(0)
            return [(next((name for name in names if name.endswith(ending)), ending), arguments)]

        def respond(*request):
            # The fakes number the calls of each answer anew, and agents go by a call's id.
            reply, own = type(fake).respond(fake, *request), rb"\1_%d" % len(fake.seen)
            reply.pieces = [re.sub(rb"(toolu|call|fc|msg|rs)_\d\b", own, p) for p in reply.pieces]
            return reply

        fake.plan_calls, fake.respond = plan_calls, respond
        return fake


def sent(fake):
    return [json.dumps(seen.json(), ensure_ascii=False) for seen in fake.seen]
