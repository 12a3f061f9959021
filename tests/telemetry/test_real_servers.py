"""Runs the examples against real Jaeger, OTLP receiver and Prometheus servers."""

import re
import shutil
from pathlib import Path

import pytest

from agentwatch._hash_keys import read_store_key
from tests.support import servers
from tests.support.programs import find_free_port
from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
JAEGER_EXAMPLE = (EXAMPLES / "jaeger.py").read_text()
MINIMAL_AGENT = """
    import sys
    from agentwatch import configure, watch_loop, watch_tool

    configure(service_name=sys.argv[1])
    with watch_loop("agent"), watch_tool("search"):
        pass
"""


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with servers.start_jaeger(tmp_path_factory.mktemp("jaeger")) as server:
        yield server


def test_jaeger_receives_span_tree_with_sequence_ids_hashes_and_halt(jaeger, python, stored, store):
    result = python(JAEGER_EXAMPLE, **jaeger.env)
    key = read_store_key(store)
    run = stored()
    assert f"/trace/{run.start.trace}" in result.stdout
    spans = jaeger.wait_for_spans(run.start.trace, len(run.steps) + 2)
    assert len(spans) == len(run.steps) + 2
    names = {span["spanID"]: span["operationName"] for span in spans}
    steps = sorted(
        (span for span in spans if "agentwatch.seq" in span["tags"]),
        key=lambda span: int(span["tags"]["agentwatch.seq"]),
    )
    assert [(names[span["references"][0]["spanID"]], span["operationName"]) for span in steps[:7]] == [
        ("invoke_agent support_agent", "chat gpt-4o"),
        ("invoke_agent support_agent", "execute_tool find_order"),
        ("invoke_agent check_policy", "chat gpt-4o"),
        ("invoke_agent check_policy", "execute_tool read_policy"),
        ("invoke_agent check_policy", "chat gpt-4o"),
        ("invoke_agent support_agent", "chat gpt-4o"),
        ("invoke_agent support_agent", "execute_tool refund"),
    ]
    assert [
        (int(tags["agentwatch.seq"]), tags["agentwatch.input.hash"], tags.get("agentwatch.output.hash", ""))
        for tags in (span["tags"] for span in steps)
    ] == [
        (step.seq, key.rehash(step.start.input_hash), key.rehash(step.end.output_hash)) for step in run.steps
    ]
    (root,) = [span["tags"] for span in spans if not span["references"]]
    assert (root["agentwatch.halt.reason"], root["error"]) == ("loop", True)
    assert (
        sum(int(span["tags"].get("gen_ai.usage.input_tokens", 0)) for span in spans) == run.usage.input_tokens
    )


def test_jaeger_ui_port_causes_one_warning_with_fix(jaeger, python):
    (message,) = python(MINIMAL_AGENT, "shop", OTEL_EXPORTER_OTLP_ENDPOINT=jaeger.ui).stderr.splitlines()
    assert "2 spans were not sent" in message
    assert "OTLP/HTTP port, usually 4318" in message


def test_collector_accepts_every_otlp_protocol(tmp_path, python):
    with servers.start_otlp_receiver(tmp_path) as receiver:
        for service, protocol, endpoint in [
            ("by-protobuf", "http/protobuf", receiver.http),
            ("by-json", "http/json", receiver.http),
            ("by-grpc", "grpc", receiver.grpc),
        ]:
            variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
            assert python(MINIMAL_AGENT, service, **variables).stderr == ""
            wait_until(
                lambda service=service: re.search(
                    f"{service} .* invoke_agent agent", receiver.capture_screen()
                )
            )

        wrong_port = python(MINIMAL_AGENT, "shop", OTEL_EXPORTER_OTLP_ENDPOINT=receiver.grpc)
        assert "OTLP/HTTP port, usually 4318" in wrong_port.stderr


def test_prometheus_scrapes_example_and_fires_halt_alert(tmp_path, spawn):
    port = find_free_port()
    example_directory = shutil.copytree(EXAMPLES / "prometheus", tmp_path / "prometheus")
    config = example_directory / "prometheus.yml"
    config.write_text(
        config.read_text().replace("localhost:9464", f"127.0.0.1:{port}").replace("5s", "500ms")
    )
    with servers.start_prometheus(config) as prometheus:
        spawn(
            (example_directory / "worker.py").read_text(),
            1000,
            OTEL_METRICS_EXPORTER="prometheus",
            OTEL_EXPORTER_PROMETHEUS_HOST="127.0.0.1",
            OTEL_EXPORTER_PROMETHEUS_PORT=str(port),
        )
        (alert,) = wait_until(lambda: prometheus.run_query('ALERTS{alertstate="firing"}'), 90)
        assert (alert["metric"]["alertname"], alert["metric"]["agentwatch_halt_reason"]) == (
            "AgentHalted",
            "budget",
        )
        assert prometheus.run_query('agentwatch_cost_usd_total{gen_ai_request_model="gpt-4o"} > 0')
        assert prometheus.run_query(
            'agentwatch_step_duration_seconds_count{agentwatch_step_name="read_page"}'
        )
