"""Tests how the runtime starts its exporters."""

import pytest

from agentwatch import configure, flush, watch_loop
from agentwatch._runtime import metrics_setup
from tests.support.collector import Collector


@pytest.mark.expects_internal_error
def test_metrics_startup_error_is_retried_and_does_not_prevent_span_export(monkeypatch):
    attempts = []

    def raise_import_error(settings):
        attempts.append(settings)
        raise ImportError

    monkeypatch.setattr(metrics_setup, "start_metric_export", raise_import_error)
    with Collector() as collector:
        configure(endpoint=collector.url)
        with watch_loop("agent"):
            pass
        assert flush()
    assert len(collector.spans) == 1
    assert len(attempts) > 1
