"""What a configuration means for requests. A reload swaps it whole."""

from dataclasses import dataclass

from fairgate.config.schema import Config
from fairgate.inference.catalog import Catalog
from fairgate.inference.isolation import Isolation
from fairgate.inference.policies import Policies


@dataclass(frozen=True, slots=True)
class Site:
    config: Config
    catalog: Catalog
    isolation: Isolation
    policies: Policies
