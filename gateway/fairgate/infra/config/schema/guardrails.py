"""Settings of guardrails."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from fairgate.infra.config.schema.base import MIB, Block, Seconds, SecretRef, Url

Action = Literal["mask", "block", "log"]
Treatment = Literal["mask", "block", "log", "allow"]  # of one category
Stage = Literal["pre", "post"]
Type = Literal[
    "hide_secrets",
    "pii",
    "injection_patterns",
    "injection_judge",
    "llama_guard",
    "prompt_guard",
    "http",
]

MASKERS = ("hide_secrets", "pii")
# These judge what the model is told, so they have no post stage.
INJECTION_CHECKS = ("injection_patterns", "injection_judge", "prompt_guard")
WITH_MODEL = ("injection_judge", "llama_guard", "prompt_guard")
# What each type can report. An `http` guardrail's service names its own.
CATEGORIES: dict[str, tuple[str, ...]] = {
    "hide_secrets": ("token", "private_key", "password"),
    "pii": ("email", "phone", "card", "iban", "ip", "ssn", "nir", "person", "location"),
    "injection_patterns": ("override", "extraction", "jailbreak", "impersonation", "exfiltration"),
    "injection_judge": ("injection",),
    "prompt_guard": ("injection",),
    "llama_guard": (*(f"S{number}" for number in range(1, 15)), "unsafe"),
}


class Guardrail(Block, frozen=True, kw_only=True):
    keeper: ClassVar[str] = "guardrails"

    name: str
    type: Type
    orgs: tuple[str, ...] = ()
    teams: tuple[str, ...] = ()
    stages: tuple[Stage, ...] | None = None
    action: Action | None = None
    actions: dict[str, Treatment] | None = None
    timeout: Annotated[Seconds, Meta(le=600)] = Seconds(5)
    on_error: Literal["block", "allow"] = "block"
    unreadable: Literal["refuse", "strip", "allow"] = "refuse"
    restore: bool = False
    tool_results: bool = False
    stream_check_bytes: Annotated[int, Meta(ge=64, le=MIB)] = 1024
    phone_regions: tuple[str, ...] | None = None
    spacy_model: Path | None = None
    model: str | None = None
    threshold: Annotated[float, Meta(gt=0, le=1)] = 0.9
    labels: tuple[str, ...] | None = None
    url: Url | None = None
    token_file: SecretRef | None = None
    ca_file: Path | None = None
    allow_external: bool = False

    @property
    def masks(self) -> bool:
        return self.type in MASKERS

    def runs_at(self, stage: Stage) -> bool:
        if self.stages is None:
            return stage == "pre" or self.type not in INJECTION_CHECKS
        return stage in self.stages

    def action_for(self, category: str) -> Treatment:
        default = self.action or ("mask" if self.masks else "block")
        return (self.actions or {}).get(category, default)
