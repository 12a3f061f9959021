"""Selects the MeterProvider that the metrics go to, if any."""

from agentwatch._internal_errors import report_error
from agentwatch._settings import Settings
from agentwatch._telemetry import exporters, providers
from agentwatch._telemetry.metrics import Metrics
from agentwatch._util import threads
from agentwatch._util.process_state import ProcessService, process_state
lazy from agentwatch._telemetry.metric_export import MetricExport


class _ScrapedMetrics(ProcessService):
    """Holds the metrics of the scrape endpoint, so that its port and counters persist across `configure`."""

    metrics: Metrics | None = None

    def after_fork_in_child(self) -> None:
        self.metrics = None


_scraped = process_state.register(_ScrapedMetrics())


def find_application_metrics(settings: Settings) -> Metrics | None:
    """Return metrics that go through the application's provider, or None if it has none yet."""
    provider = settings.meter_provider or providers.find_meter_provider()
    return Metrics(provider) if provider else None


def start_metric_export(settings: Settings) -> Metrics | None:
    """Return metrics that go to the exporters in OTEL_METRICS_EXPORTER, or None if it names none."""
    if not exporters.read_names("METRICS"):
        return None
    if _scraped.metrics is not None:
        return _scraped.metrics
    export = MetricExport(settings, report_error, threads.start_thread)
    metrics = Metrics(export.provider, export)
    if export.is_scraped:
        _scraped.metrics = metrics
    return metrics
