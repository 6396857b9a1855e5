"""What is read from the running requests at each scrape, and so costs them nothing."""

from collections.abc import Callable, Iterable

from fairgate.inference.flight import Flight
from fairgate.inference.site import Site
from fairgate.telemetry.metrics import Labels, Metrics, always


def sample_tokens(metrics: Metrics, site: Callable[[], Site], running: Iterable[Flight]) -> None:
    def samples() -> Iterable[tuple[Labels, float]]:
        config = site().config
        tokens: dict[Labels, float] = {(p.name, o.name): 0 for p in config.pool for o in config.org}
        for flight in running:
            if flight.pool and (attempt := flight.attempt) and not attempt.outcome.done():
                usage, labels = attempt.usage(), (flight.pool, flight.caller.org)
                tokens[labels] = tokens.get(labels, 0) + usage.prompt + usage.completion
        return tokens.items()

    metrics.sampled("inflight_tokens", "Tokens of running calls.", "pool org", samples, always)
