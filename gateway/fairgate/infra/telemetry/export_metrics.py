"""The metrics of exports: an exporter shows its own, and the gateway those of all together."""

from collections.abc import Callable, Mapping

from fairgate.infra.telemetry.metrics import Metrics, always
from fairgate.wire.contracts.exporter import ExportStatus

_FIGURES: dict[str, tuple[str, Callable[[ExportStatus], float]]] = {
    "export_waiting": ("Objects in the spool.", lambda s: s.waiting),
    "export_waiting_bytes": ("Their size.", lambda s: s.waiting_bytes),
    "export_lag_seconds": ("How long the oldest has waited.", lambda s: s.lag),
    "export_held_up": ("1 while deliveries fail or cannot be locked.", lambda s: bool(s.problem)),
    "export_delivered_total": ("Objects that have arrived.", lambda s: s.delivered),
    "export_retries_total": ("Failed attempts that will be repeated.", lambda s: s.retries),
    "export_failed_total": ("Objects that were given up.", lambda s: s.failed),
}
_NEVER_SUMMED = ("export_lag_seconds", "export_held_up")


def sample_exports(
    metrics: Metrics,
    statuses: Callable[[], Mapping[str, ExportStatus]],
    own: Callable[[], bool] = always,
) -> None:
    """Adds the metrics of exports.

    They are summed over workers only while each runs its `own` exporter. Remote exporters are
    seen by every worker, and would be counted many times.
    """

    def add(name: str, text: str, figure: Callable[[ExportStatus], float]) -> None:
        metrics.sampled(
            name,
            text,
            "export",
            lambda: [((export,), figure(status)) for export, status in statuses().items()],
            None if name in _NEVER_SUMMED else own,
        )

    for name, (text, figure) in _FIGURES.items():
        add(name, text, figure)
