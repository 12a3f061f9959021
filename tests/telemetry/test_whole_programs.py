"""Tests export end to end, in a subprocess that runs from startup to exit."""

import base64
import os
import shlex
from collections import Counter

import pytest

from tests.support.collector import Collector
from tests.support.model_server import ModelServer, Reply

AGENT = """
    from agentwatch import configure, flush, watch_loop, watch_tool

    @watch_tool
    def double_number(number):
        return 2 * number

    @watch_loop
    def run_agent(step_count):
        for number in range(step_count):
            double_number(number)
"""
APPLICATION_PROVIDER = """
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
"""


def test_no_exporter_means_no_network_access_or_sdk_import(python):
    program = """
    import sys
    sys.addaudithook(lambda name, _: name in ("socket.connect", "socket.getaddrinfo") and print(name))
    """
    main_source = """
    run_agent(3)
    assert flush()
    print([name for name in ("opentelemetry.sdk", "structlog", "requests") if name in sys.modules])
    """
    result = python(program + AGENT + main_source)
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.parametrize(
    "setup_source",
    [APPLICATION_PROVIDER + AGENT, AGENT + "\n    configure()" + APPLICATION_PROVIDER],
    ids=["before", "after"],
)
def test_application_provider_is_kept_and_exports_each_span_once(setup_source, python):
    main_source = """
    tracer = trace.get_tracer("app")
    with tracer.start_as_current_span("request"), watch_loop("agent"), watch_tool("fetch"):
        tracer.start_span("GET").end()
    assert trace.get_tracer_provider() is provider
    """
    with Collector() as collector:
        assert python(setup_source + main_source, **collector.env).stderr == ""
    names = {span.id: span.name for span in collector.spans}
    assert sorted((span.name, names.get(span.parent)) for span in collector.spans) == [
        ("GET", "execute_tool fetch"),
        ("execute_tool fetch", "invoke_agent agent"),
        ("invoke_agent agent", "request"),
        ("request", None),
    ]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_export_only_their_own_spans(python, cli):
    main_source = """
    import os
    run_agent(2)
    for child in range(10):
        if os.fork() == 0:
            run_agent(1)
            if child % 2:
                flush()
            os._exit(0)
    for _ in range(10):
        assert os.wait()[1] == 0
    """
    with Collector() as collector:
        python(AGENT + main_source, **collector.env)
        cli("export", "--all", "--endpoint", collector.url)
    assert len({span.id for span in collector.spans}) == len(collector.spans)
    assert sorted(Counter(span.trace for span in collector.spans).values()) == [2] * 10 + [3]


@pytest.mark.parametrize("failure_mode", ["refuses", "stalls"])
def test_unavailable_collector_warns_once_with_working_export_command(failure_mode, spawn, cli, tmp_path):
    main_source = """
    import sys
    configure(endpoint=sys.argv[1], store=sys.argv[2])
    run_agent(5)
    print("done")
    """
    collector = Collector()
    collector.responder = collector.stall_request
    with collector:
        if failure_mode == "refuses":
            collector.__exit__()
        # The request timeout exceeds the test's, so only the exit timeout can end the wait.
        child = spawn(
            AGENT + main_source, collector.url, tmp_path / "own store", OTEL_EXPORTER_OTLP_TIMEOUT="999"
        )
        assert child.stdout.readline() == "done\n"
        (warning,) = child.communicate(timeout=20)[1].splitlines()
    assert "6 spans were not sent" in warning
    variable, program, *arguments = shlex.split(warning.partition("To send them later: ")[2])
    collector.responder = lambda request: None
    with collector:
        cli(*arguments, env=os.environ | dict([variable.split("=", 1)]))
    assert (program, len(collector.spans)) == ("agentwatch", 6)


def test_slow_collector_receives_all_spans_with_bounded_memory(python):
    main_source = """
    import psutil
    memory = psutil.Process().memory_info
    run_agent(5_000)
    assert flush(90)
    before = memory().rss
    run_agent(50_000)
    during_backlog = memory().rss
    assert flush(90)
    print(max(during_backlog, memory().rss) - before)
    """
    with Collector(delay=0.05) as collector:
        result = python(AGENT + main_source, **collector.env)
    ids = [span.message.span_id for span in collector.spans]
    assert (len(ids), len(set(ids)), result.stderr) == (55_002, 55_002, "")
    assert int(result.stdout) < 12e6  # 50,000 spans in memory would take over 40 MB


def test_api_key_is_absent_from_export_store_and_logs(python, store, tmp_path):
    key = "sk-proj-" + base64.b32encode(b"not a real key, just a test").decode().rstrip("=")
    program = """
    import sys
    from agentwatch import watch_loop, watch_tool

    @watch_tool
    def fetch_page(note, url, fail):
        if fail:
            raise ValueError(f"VISIBLE {note} was refused by {url}")
        return {"echo": note}

    @watch_loop
    def run_agent(key):
        for fail in (False, True):
            fetch_page(key, f"https://example.com/v1?api_key={key}", fail)

    try:
        run_agent(sys.argv[1])
    except ValueError:
        pass
    """
    log = tmp_path / "log.jsonl"
    variables = {"AGENTWATCH_EXPORT_CONTENT": "1", "AGENTWATCH_LOG": "debug", "AGENTWATCH_LOG_FILE": str(log)}
    with Collector() as collector:
        result = python(program, key, **variables, **collector.env)
    for output in (
        b"".join(request.body for request in collector.requests),
        b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file()),
        log.read_bytes(),
        result.stderr.encode(),
    ):
        assert b"VISIBLE" in output
        assert key[-20:].encode() not in output


def test_sampling_affects_export_but_not_guards_or_store(python, cli, stored):
    main_source = """
    from agentwatch import Halted, guard
    try:
        with guard.budget(tool_calls=3):
            run_agent(9)
    except Halted as halt:
        print(halt.reason)
    """
    with Collector() as collector:
        assert (
            python(AGENT + main_source, OTEL_TRACES_SAMPLER="always_off", **collector.env).stdout
            == "budget\n"
        )
        cli("export", "--all", "--endpoint", collector.url)
        assert (len(stored().steps), collector.requests) == (3, [])
        cli("export", "last", "--endpoint", collector.url)
    assert len(collector.spans) == 4


def test_pool_workers_export_spans_at_exit(python):
    main_source = """
    if __name__ == "__main__":
        from concurrent.futures import ProcessPoolExecutor
        with ProcessPoolExecutor(2) as pool:
            list(pool.map(run_agent, [1, 1, 1]))
    """
    with Collector() as collector:
        python(AGENT + main_source, **collector.env)
    assert len(collector.spans) == 6


def test_token_usage_is_counted_once_with_client_instrumentation(python):
    program = """
    import anthropic
    from agentwatch import watch_llm, watch_loop

    client = anthropic.Anthropic()

    def call_model(text):
        messages = [{"role": "user", "content": text}]
        return client.messages.create(model="claude-haiku-4-5", max_tokens=9, messages=messages)

    with watch_loop("agent"):
        call_model("seen by the client patch")
        watch_llm(call_model)("seen by the decorator too")
    """
    replies = [Reply("a", input_tokens=50, output_tokens=10), Reply("b", input_tokens=30, output_tokens=10)]
    with Collector() as collector, ModelServer(replies) as model:
        python(APPLICATION_PROVIDER + program, **collector.env, **model.env)
    tokens = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")
    assert sum(span.attributes.get(name, 0) for span in collector.spans for name in tokens) == 100
