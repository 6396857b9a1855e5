"""An imported configuration serves, after just the commands that the import prints."""

import json
import re
import shlex

import pytest
from click.testing import CliRunner

from fairgate.cli import main
from tests.support.processes import Gateway
from tests.support.providers import ANSWER, FakeAnthropic, FakeOpenAI
from tests.support.waiting import until

LITELLM = """
model_list:
  - model_name: main
    litellm_params: {{model: openai/m, api_base: "{first}/v1", api_key: first-key}}
  - model_name: spare
    litellm_params:
      model: anthropic/m2
      api_base: {second}
      api_key: os.environ/SECOND_KEY
      input_cost_per_token: 1e-6
      output_cost_per_token: 5e-6
litellm_settings: {{num_retries: 0, fallbacks: [main: [spare]], max_budget: 9, budget_duration: 1d}}
"""
LLMGATE = """
providers:
  - {{name: openai, base_url: "{first}", api_key: first-key, model: main}}
  - name: anthropic
    base_url: {second}
    api_key: ${{SECOND_KEY}}
    model: spare
    price_in: 1
    price_out: 5
max_attempts: 1
redact_pii: false
block_prompt_injection: false
"""


def fairgate(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("product", ["litellm", "llmgate"])
def test_an_imported_configuration_serves_falls_back_and_charges(lab, monkeypatch, product):
    monkeypatch.setenv("SECOND_KEY", "second-key")
    source, config = lab.path("config.yaml"), lab.path("site") / "gateway.hcl"
    with FakeOpenAI("first-key") as first, FakeAnthropic("second-key") as second:
        text = LITELLM if product == "litellm" else LLMGATE
        source.write_text(text.format(first=first.url, second=second.url))
        output = fairgate("import", product, str(source), "-o", str(config))
        config.write_text('listen = "127.0.0.1:0"\n' + config.read_text())
        gateway = lab.own(Gateway(config))
        commands = [shlex.split(line) for line in re.findall(r"(?m)^  fairgate (.*)", output)]
        key = [fairgate(*each) for each in commands if each[0] != "serve"][-1].strip()

        def ask(text):
            body = {"model": "main", "messages": [{"role": "user", "content": text}]}
            return gateway.post("/v1/chat/completions", body, key).json()

        assert ask("one")["choices"][0]["message"]["content"] == ANSWER
        first.will("fail", status=503)
        assert ask("two")["model"] == "spare"

    def charged():
        return sum(row["usd"] for row in json.loads(fairgate(*spend))["rows"])

    spend = ["spend", "--format", "json", "-c", str(config)]
    assert until(charged, "the charge") == (100 * 1 + 20 * 5) / 1e6
