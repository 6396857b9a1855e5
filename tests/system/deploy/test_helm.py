"""The chart: Helm's and Kubernetes' own checks, and each container's view of its files."""

import json
import re

import pytest
import trustme
import yaml

from fairgate.cli.sidecar import sidecar
from fairgate.infra.config.fields import walk_values
from fairgate.infra.config.load import load_config
from fairgate.infra.config.schema import SecretRef
from tests.support.processes import FAIRGATE
from tests.system.deploy.tools import DEPLOY, from_conda, kubernetes_validate, run, slow

pytestmark = pytest.mark.timeout(600)  # the first run installs the tools

CHART = DEPLOY / "helm/fairgate"
KINDS = ("guardrails", "mcp", "exporter")
FEATURES = """
guardrail "secrets" {
  type  = "hide_secrets"
  teams = ["research"]
}
mcp_server "docs" {
  url        = "https://mcp.example.org/mcp"
  token_file = "/run/secrets/mcp/own"
}
export "archive" {
  kind            = "s3"
  bucket          = "audit"
  access_key_file = "/run/secrets/exporter/own"
  secret_key_file = "/run/secrets/exporter/own"
}
"""


def values(mode, *, tls=False):
    own = {"mode": mode, "replicas": 2, "tlsSecret": "inner-tls" if tls else ""}
    return {
        "replicas": 3,
        "store": "postgres",
        "valkey": True,
        "tlsSecret": "outer-tls" if tls else "",
        "config": yaml.safe_load((CHART / "values.yaml").read_text())["config"] + FEATURES,
        "settings": {"limits": {"max_body_bytes": 64 * 2**20}, "log": {"access": True}},
        "sidecars": {kind: own | {"secret": f"of-{kind}"} for kind in KINDS},
        "nodeSelector": {"role": "cpu"},
        "persistence": {"storageClass": "fast"},
        "networkPolicy": {"vllm": {"enabled": True, "namespace": "gpu", "podLabels": {"a": "b"}}},
    }


SETUPS = {
    "defaults": {},
    "children": values("child"),
    "containers": values("container"),
    "deployments": values("deployment"),
    "tls": values("deployment", tls=True),
}


def helm(verb, given, *flags, status=0):
    command = [from_conda("helm", "kubernetes-helm"), verb, CHART, "-n", "llm", "-f", "-", *flags]
    return run(*command, input=json.dumps(given), status=status)


def secrets():
    """Those that values.yaml asks the operator for."""
    authority = trustme.CA()
    pair = authority.issue_cert("example.org")
    pems = (pair.cert_chain_pems[0], pair.private_key_pem, authority.cert_pem)
    names = ("tls.crt", "tls.key", "ca.crt")
    tls = {name: pem.bytes().decode() for name, pem in zip(names, pems, strict=True)}
    keys = ["master.key", "cache-salt.key", "metrics.token", *(f"{kind}.token" for kind in KINDS)]
    main = dict.fromkeys(keys, "k" * 32)
    main |= {"postgres.dsn": "postgresql://db/fairgate", "valkey.url": "valkey://valkey"}
    own = {f"of-{kind}": {"own": "secret"} for kind in KINDS}
    return {"fairgate": main, "inner-tls": tls, "outer-tls": tls, **own}


def mounted(pod, container, existing):
    """The files that Kubernetes would give a container from Secrets."""
    volumes, files = {volume["name"]: volume for volume in pod["volumes"]}, {}
    for mount in container["volumeMounts"]:
        if mount["name"] != "state" and (source := volumes[mount["name"]].get("secret")):
            data = existing[source["secretName"]]
            keys = [item["key"] for item in source["items"]] if "items" in source else data
            files |= {f"{mount['mountPath']}/{key}": data[key] for key in keys}
    return files


@pytest.mark.parametrize("setup", SETUPS)
def test_each_container_has_a_valid_configuration_and_only_its_own_secrets(setup, tmp_path):
    helm("lint", SETUPS[setup], "--strict")
    objects = list(filter(None, yaml.safe_load_all(helm("template", SETUPS[setup]))))
    text = next(each for each in objects if each["kind"] == "ConfigMap")["data"]["gateway.hcl"]
    existing, views = secrets(), {}
    for each in objects:
        if pod := each.get("spec", {}).get("template", {}).get("spec"):
            assert ("volumeClaimTemplates" in each["spec"]) == (
                pod["containers"][0]["name"] in ("gateway", "exporter")
            )
            for container in pod["containers"] + pod.get("initContainers", []):
                views[container["name"]] = mounted(pod, container, existing)
                if container["name"] in KINDS:
                    check_arguments(container["args"], views[container["name"]])
    for path, content in (item for view in views.values() for item in view.items()):
        (file := tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    (file := tmp_path / "gateway.hcl").write_text(text.replace('"/run/', f'"{tmp_path}/run/'))
    assert "OK" in run(*FAIRGATE, "check-config", "-c", file)

    file.write_text(text)
    for block, _, value in walk_values(load_config(file, check_secrets=False).config):
        path = value.target if isinstance(value, SecretRef) else str(value)
        if path.startswith("/run/"):
            reader = block.keeper if block.keeper in views else "gateway"
            assert path in views[reader]
            assert reader == "gateway" or path not in views["gateway"]
    for kind in views.keys() - {"gateway"}:
        shared = [path for path in views[kind] if path.startswith("/run/secrets/fairgate/")]
        assert shared == [f"/run/secrets/fairgate/{kind}.token"]
    services = {each["metadata"]["name"] for each in objects if each["kind"] == "Service"}
    assert set(re.findall(r"([\w-]+)\.llm\.svc", text)) <= services


def check_arguments(arguments, files):
    flags = dict(argument.partition("=")[::2] for argument in arguments[2:])
    assert flags.keys() <= {flag for option in sidecar.params for flag in option.opts}
    assert {value for value in flags.values() if value.startswith("/run/")} <= files.keys()


@slow
@pytest.mark.parametrize("setup", SETUPS)
def test_the_manifests_fit_the_schemas_of_kubernetes(setup, tmp_path):
    (file := tmp_path / "all.yaml").write_text(helm("template", SETUPS[setup]))
    assert "StatefulSet".lower() in run(kubernetes_validate(), "--strict", file).lower()
    file.write_text(file.read_text().replace("readinessProbe", "readynessProbe"))
    run(kubernetes_validate(), "--strict", file, status=1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"replicas": 2, "store": "postgres"}, "needs store: postgres and valkey"),
        ({"replicas": 2, "valkey": True}, "needs store: postgres and valkey"),
        ({"sidecars": {"mcp": {"mode": "pod"}}}, "child, container or deployment"),
        ({"networkPolicy": {"vllm": {"enabled": True}}}, "podLabels is empty"),
    ],
)
def test_values_that_would_do_harm_are_refused(given, message):
    assert message in helm("template", given, status=1)
