"""Rules for where sidecars run, and whether they can."""

from fairgate.config.diagnostics import did_you_mean, either, quote
from fairgate.config.extras import missing_extra
from fairgate.config.findings import Findings
from fairgate.config.schema import Config
from fairgate.config.schema.sidecars import MODULES, USED_BY, Sidecar
from fairgate.config.values import is_confidential


def check_sidecars(config: Config, findings: Findings) -> None:
    for sidecar in config.sidecar:
        if sidecar.name not in MODULES:
            advice = did_you_mean(findings.report.closest(sidecar.name, MODULES))
            known = either([quote(name) for name in MODULES])
            findings.error(sidecar, "name", f"a sidecar is {known}{advice}")
        elif sidecar.urls:
            _elsewhere(sidecar, findings)
        elif findings.sure(sidecar, "urls"):
            for name in ("token_file", "ca_file", "gateway_url"):
                if getattr(sidecar, name) is not None:
                    findings.error(sidecar, name, f"{name} is for a sidecar with urls")


def _elsewhere(sidecar: Sidecar, findings: Findings) -> None:
    if sidecar.processes is not None:
        findings.error(sidecar, "processes", "a sidecar has either urls or processes")
    if sidecar.token_file is None:
        findings.error(sidecar, "token_file", "a sidecar with urls needs a token_file")
    if not all(map(is_confidential, sidecar.urls)):
        message = "urls: without https, the token and all that the sidecar is sent travel in clear"
        findings.warn(sidecar, "urls", message)


def check_extras(config: Config, findings: Findings) -> None:
    """That the sidecars which the gateway would start are installed."""
    for name, sidecar in config.sidecars_needed().items():
        if not sidecar.urls and findings.sure(sidecar, "urls") and (advice := missing_extra(name)):
            findings.error(config, USED_BY[name], advice)
