"""Tests that an invalid OTEL_* variable causes one warning that names it, and does not fail the run."""

from importlib.metadata import EntryPoints

import pytest

from agentwatch import configure, flush, watch_loop, watch_tool
from agentwatch._telemetry import exporters
from tests.support.collector import Collector

SECRET = "hunter2"
METRICS = {"OTEL_METRICS_EXPORTER": "otlp"}


@pytest.fixture
def run_agent(monkeypatch, capsys, caplog):
    """Return a function that runs an agent twice with `variables`, and returns the collector and all
    warnings.
    """

    def run_with_variables(variables):
        with Collector() as collector:
            for name, value in (collector.env | variables).items():
                monkeypatch.setenv(name, value)
            for _ in range(2):
                with watch_loop("agent"):
                    assert watch_tool(lambda: 42)() == 42
            assert flush()
            monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
            configure()  # closes the exporters while the collector is up
        warnings = capsys.readouterr().err.splitlines() + caplog.messages
        assert SECRET not in "".join(warnings)
        return collector, warnings

    return run_with_variables


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_SDK_DISABLED", "1"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_TRACES_EXPORTER", "jeager"),
        ("OTEL_TRACES_EXPORTER", "zipkin,otlp"),
        ("OTEL_RESOURCE_ATTRIBUTES", f"team=a,{SECRET}"),
        ("OTEL_BSP_SCHEDULE_DELAY", "-1"),
        ("OTEL_BSP_SCHEDULE_DELAY", "1e300"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "udp"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "nan"),
        ("OTEL_EXPORTER_OTLP_METRICS_TIMEOUT", "-1"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization: {SECRET}"),
        ("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization: Basic {SECRET}=="),
        ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", f"a={SECRET}%0Ab"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "missing.pem"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "0"),
        ("OTEL_METRIC_EXPORT_TIMEOUT", "soon"),
        ("OTEL_METRICS_EXEMPLAR_FILTER", "sometimes"),
        ("OTEL_PYTHON_TRACER_PROVIDER", "missing"),
        ("OTEL_PYTHON_METER_PROVIDER", "missing"),
        ("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "1"),
    ],
)
def test_invalid_value_warns_once_and_uses_default(variable, value, run_agent):
    collector, (warning,) = run_agent(METRICS | {variable: value})
    assert variable in warning
    assert len(collector.spans) == 4
    assert "/v1/metrics" in [request.path for request in collector.accepted]


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_EXPORTER_OTLP_TIMEOUT": "0"},
        {"OTEL_BSP_SCHEDULE_DELAY": "0"},
        {"OTEL_METRIC_EXPORT_TIMEOUT": "0"},
        {"OTEL_PYTHON_TRACER_PROVIDER": "", "OTEL_METRICS_EXEMPLAR_FILTER": ""},
        {"OTEL_RESOURCE_ATTRIBUTES": "team=\udcff", "OTEL_SERVICE_NAME": "\udcff"},
    ],
)
def test_valid_edge_case_value_does_not_warn(variables, run_agent):
    collector, warnings = run_agent(METRICS | variables)
    assert (len(collector.spans), warnings) == (4, [])


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": f"user:{SECRET}@127.0.0.1:1", **METRICS},
        {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "127.0.0.1:1"},
        {"OTEL_TRACES_EXPORTER": "logging"},
        {"OTEL_TRACES_EXPORTER": "jeager", "OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "missing"},
    ],
)
def test_unusable_exporter_has_no_fallback_destination(variables, run_agent):
    collector, (warning,) = run_agent(variables)
    assert next(iter(variables)) in warning
    assert collector.requests == []


@pytest.mark.parametrize(
    ("variable", "value", "span_count"),
    [("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", 0), ("OTEL_METRICS_EXPORTER", "prometheus", 4)],
)
def test_missing_package_disables_only_its_exporter(variable, value, span_count, run_agent, monkeypatch):
    monkeypatch.setattr(exporters, "_find_entry_points", lambda signal: EntryPoints())
    collector, (warning,) = run_agent({variable: value})
    assert variable in warning and f"{value} extra" in warning
    assert len(collector.spans) == span_count


def test_invalid_values_keep_valid_headers_and_common_variable(run_agent):
    collector, warnings = run_agent(
        {
            "OTEL_EXPORTER_OTLP_HEADERS": f"{SECRET},x-team=a",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "zstd",
        }
    )
    headers = collector.requests[0].headers
    assert (headers["x-team"], headers["content-encoding"], len(warnings)) == ("a", "gzip", 2)


@pytest.mark.parametrize(
    ("variable", "traceparent", "tracestate"),
    [("TRACEPARENT", "00-zz", ""), ("TRACESTATE", f"00-{'a' * 32}-{'b' * 16}-01", f",{SECRET}")],
)
def test_invalid_trace_context_warns_once(variable, traceparent, tracestate, run_agent):
    variables = {"TRACEPARENT": traceparent, "TRACESTATE": f"agentwatch={'c' * 16}{tracestate}"}
    collector, (warning,) = run_agent(variables)
    assert variable in warning
    assert len(collector.spans) == 4


@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many", "OTEL_TRACES_EXPORTER": "console"},
        {"OTEL_EXPORTER_OTLP_COMPRESSION": "zstd", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"},
        {"OTEL_EXPORTER_ZIPKIN_TIMEOUT": "10s", "OTEL_TRACES_EXPORTER": "zipkin_json"},
    ],
)
def test_value_rejected_by_sdk_warns_once(variables, python):
    result = python("import agentwatch; agentwatch.configure()", **Collector().env, **variables)
    (warning,) = result.stderr.splitlines()
    assert next(iter(variables)) in warning
