"""The `tracing` block."""

import pytest

from fairgate.infra.config.checks.services import collector_url

GRPC = 'protocol = "grpc"'


def block(endpoint, *more):
    return "\n".join(["tracing {", f'endpoint = "{endpoint}"', *more, "}"])


@pytest.mark.parametrize(
    ("text", "url"),
    [
        (block("https://otel.example.org:4318"), "https://otel.example.org:4318/v1/traces"),
        (block("HTTPS://otel.example.org/otlp/"), "https://otel.example.org/otlp/v1/traces"),
        (block("http://otel/v1/traces/", "insecure = true"), "http://otel/v1/traces"),
        (block("otel.example.org:4317", GRPC), "https://otel.example.org:4317"),
        (block("[::1]:4317", GRPC, "insecure = true"), "http://[::1]:4317"),
    ],
)
def test_an_endpoint_gives_the_collectors_url(folder, text, url):
    assert collector_url(folder.config(text).tracing) == url


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (block("http://otel:4318"), "use https, or set insecure = true"),
        (block("otel:4318"), "must start with http"),
        (block("https://me:pw@otel"), "must not hold credentials"),
        (block("https://otel/?key=1"), "must not have a query"),
        (block("https://otel:4317", GRPC), "host:port"),
        (block("otel", GRPC), "host:port"),
        (block("https://otel", "sample_ratio = 10"), "sample_ratio"),
        (block("https://otel", 'token_file = "absent"'), "token_file"),
        (block("otel:4317", 'protocol = "gprc"'), "protocol"),
        (block("otel:4317", GRPC, "insecure = true", 'ca_file = "ca.pem"'), "reached with TLS"),
    ],
)
def test_a_mistake_in_tracing_gets_advice(folder, text, advice):
    assert advice in folder.error(text, check_secrets="ca_file" not in text)


def test_a_token_in_clear_is_warned_of(folder):
    text = block("http://otel:4318", "insecure = true", 'token_file = "master.key"')
    assert "travels in clear" in str(folder.load(text).warnings)
    assert "travels in clear" not in str(folder.load(text.replace("otel", "localhost")).warnings)


def test_the_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setattr("fairgate.infra.config.checks.services.find_spec", lambda name: None)
    assert 'gRPC needs the extra "grpc"' in folder.error(block("otel:4317", GRPC))
    assert folder.config(block("https://otel")).tracing
