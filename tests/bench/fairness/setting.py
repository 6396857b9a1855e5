"""The pools that the scenarios run on, and the form of a result."""

from decimal import Decimal
from typing import NamedTuple

from fairgate.infra.config import schema
from fairgate.toolkit.replay.cluster import Cluster, Hardware

LARGE, SMALL = "large", "small"
SHARES = {LARGE: Decimal(13) / 16, SMALL: Decimal(3) / 16}
# GPU-hours, as in examples/gateway.hcl.
COST = schema.Cost(
    input_per_mtok=Decimal("0.015"),
    output_per_mtok=Decimal("0.12"),
    cached_per_mtok=Decimal("0.0015"),
)
VERDICTS = {
    ("target", True): "met",
    ("target", False): "**MISSED**",
    ("control", True): "**CONTROL PASSES**",
    ("control", False): "control fails",
    ("aside", True): "not required (holds)",
    ("aside", False): "not required (fails)",
}


class Result(NamedTuple):
    case: str
    figures: str
    holds: bool
    # A "target" must hold, a "control" must not, and an "aside" is only reported.
    role: str = "target"

    @property
    def as_expected(self):
        return self.role == "aside" or self.holds == (self.role == "target")


def report(results):
    """Prints results as a Markdown table while they come, and returns them."""
    print("| Case | Measured | Verdict |\n|---|---|---|")
    printed = []
    for result in results:
        verdict = VERDICTS[result.role, result.holds]
        print(f"| {result.case} | {result.figures} | {verdict} |", flush=True)
        printed.append(result)
    print()
    return printed


def cluster(capacity, upstreams, *, down=0, teams=None, hardware=None, **pool):
    """`teams` gives the large organisation's teams their shares."""
    blocks = [schema.Team(name=name, share=share) for name, share in (teams or {}).items()]
    nodes = [schema.Upstream(name=f"n{n}", base_url=f"http://n{n}") for n in range(upstreams)]
    model = schema.Model(name="model", pool="pool", cost=COST, upstream=tuple(nodes))
    config = schema.Config(
        master_key_file=schema.SecretRef("env", "UNUSED"),
        org=(
            schema.Org(name=LARGE, share=SHARES[LARGE], team=tuple(blocks)),
            schema.Org(name=SMALL, share=SHARES[SMALL]),
        ),
        pool=(schema.Pool(name="pool", capacity=capacity, **pool),),
        model=(model,),
    )
    return Cluster(config, model, hardware or Hardware(), [node.name for node in nodes[:down]])
