"""Everything that can be chosen when the engine starts."""

from dataclasses import dataclass, field

from fairgate.sim.engine.scheduler import SchedulerConfig
from fairgate.sim.engine.timing import Timing

VERSION = "0.32.0+simulated"


@dataclass(frozen=True, slots=True)
class Settings:
    models: tuple[str, ...] = ("sim",)
    api_key: str | None = None
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    timing: Timing = field(default_factory=Timing)
    max_model_len: int = 262_144
    max_queued: int | None = None  # counts running sequences too
    ranks: int = 1  # data-parallel schedulers, each like `scheduler`
    keep_alive_seconds: float = 5.0
    prompt_details: bool = True
    ignore_salt: bool = False
    record: bool = False

    @property
    def context_length(self) -> int:
        """vLLM will not start with a context longer than its KV cache. Here it shrinks to fit."""
        return min(self.max_model_len, self.scheduler.kv_blocks * self.scheduler.block_size)
