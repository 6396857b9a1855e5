import re
from pathlib import Path

import pytest

from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import load_config
from tests.support.processes import write_config
from tests.support.tool_servers import server_block

URL = "https://mcp.example.org/v1/"


def load(folder, settings):
    return load_config(write_config(folder, settings), check_secrets=False).config


def test_the_manuals_example_loads(tmp_path):
    page = (Path(__file__).parents[4] / "docs" / "mcp.md").read_text(encoding="utf-8")
    config = load(tmp_path, re.search(r"```hcl\n(.*?)```", page, re.DOTALL)[1])
    assert (config.mcp.separator, list(config.sidecars_needed())) == ("__", ["mcp"])


def test_a_url_is_kept_as_written(tmp_path):
    assert load(tmp_path, server_block("s", URL)).mcp_server[0].url == URL


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (server_block("a.b", URL), "invalid mcp_server name"),
        (server_block("s" * 33, URL), "invalid mcp_server name"),
        (server_block("s", URL) * 2, "duplicate"),
        (server_block("s", URL + "?key=1"), "query"),
        (server_block("s", URL + "#part"), "fragment"),
        (server_block("s", "https://me:pw@mcp.example.org"), "credentials"),
        (server_block("s", "http://mcp.example.org", None, 'token_file = "t"'), "needs https"),
        (server_block("s", URL, "2024-11-05"), "protocol"),
        (server_block("s", URL, None, 'timeout = "11m"'), "timeout"),
        (server_block("s", URL, None, 'timeout = "999ms"'), "timeout"),
        (server_block("s", URL, None, "max_response_bytes = 1023"), "max_response_bytes"),
        ('mcp { separator = "-" }', "separator"),
    ],
)
def test_a_mistake_in_an_mcp_block_is_reported_with_its_line(tmp_path, settings, complaint):
    with pytest.raises(ConfigError, match=rf":\d+: .*{complaint}"):
        load(tmp_path, settings)
