import random

import pytest
from opentelemetry import propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from agentwatch._records import Event, Failure, ModelCall, Usage
from agentwatch._settings import Settings, load_settings
from agentwatch._telemetry.assembly import SpanAssembler
from agentwatch._telemetry.sampling import Sampler
from agentwatch._telemetry.sdk_sender import SdkSender
from agentwatch._telemetry.tracing import JournalTracing, ProviderTracing
from tests.support.traced_records import (
    RUN,
    SHARED_KEY,
    START_TIME,
    TRACE,
    WITH_CONTENT,
    build_run_end,
    build_run_start,
    build_step_end,
    build_step_start,
)


def create_recording_provider():
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def start_run(tracing, **fields):
    run = build_run_start(trace="", span=0, **fields)
    return run, tracing.start_span(run, run)


def use_remote_parent(flags):
    carrier = {"traceparent": f"00-{TRACE}-00000000000000aa-{flags}", "tracestate": "shop=1"}
    return trace.use_span(trace.get_current_span(propagate.extract(carrier)))


@pytest.fixture(params=["journal", "provider", "provider that traces nothing"])
def tracing(request):
    if request.param == "journal":
        return JournalTracing(Settings())
    provider = create_recording_provider()[0] if request.param == "provider" else trace.NoOpTracerProvider()
    return ProviderTracing(provider, load_settings())


@pytest.mark.parametrize("flags", ["00", "01"])
def test_run_joins_current_trace_and_step_propagates_it(tracing, flags):
    step = build_step_start()
    carrier = {}
    with use_remote_parent(flags):
        run, span = start_run(tracing)
        with trace.use_span(span), trace.use_span(tracing.start_span(step, run)):
            propagate.inject(carrier)
    assert (run.trace, run.parent_span, run.sampled) == (TRACE, 0xAA, flags == "01")
    assert step.parent_span == run.span != step.span
    assert carrier == {"traceparent": f"00-{TRACE}-{step.span:016x}-{flags}", "tracestate": "shop=1"}


def test_step_stays_in_run_trace_under_foreign_context(tracing):
    run, _ = start_run(tracing)
    step = build_step_start()
    with use_remote_parent("01"):
        span = tracing.start_span(step, run)
    assert (f"{span.get_span_context().trace_id:032x}", step.parent_span) == (run.trace, run.span)


def test_implicit_run_step_is_trace_root(tracing):
    run, _ = start_run(tracing, lone=True)
    step = build_step_start()
    span = tracing.start_span(step, run)
    assert (run.span, step.parent_span, run.trace) == (0, 0, f"{span.get_span_context().trace_id:032x}")


def test_ids_are_independent_of_global_random_seed():
    def generate_ids():
        random.seed(1)
        return start_run(JournalTracing(Settings()))[0].trace, random.random()

    first, after_first = generate_ids()
    second, after_second = generate_ids()
    assert first != second
    assert after_first == after_second == random.Random(1).random()


def test_journal_and_provider_routes_produce_equal_spans():
    provider, provider_exporter = create_recording_provider()
    tracing = ProviderTracing(provider, load_settings({"export_content": True, "hash_key": SHARED_KEY}))
    run, root = start_run(tracing)
    step = build_step_start(kind="llm", input="hello", details={"link": [TRACE, 5]})
    retry = Event(RUN, START_TIME, "retry", 1, {"attempt": 1})
    end = build_step_end(
        1, "error", error=Failure("OSError", "other", "no"), llm=ModelCall("m", usage=Usage(1, 2))
    )
    with trace.use_span(root):
        tracing.end_span(tracing.start_span(step, run), step, end, [retry], run)
    tracing.end_span(root, run, build_run_end(), [], run)

    journal_exporter = InMemorySpanExporter()
    SdkSender(journal_exporter).send_batch(
        SpanAssembler(WITH_CONTENT, lambda run: True).assemble_spans([run, step, retry, end, build_run_end()])
    )

    def extract_fields(span):
        return (
            (span.name, span.kind, span.start_time, span.end_time, span.status.description),
            (span.context.trace_id, span.context.span_id, span.parent and span.parent.span_id),
            {
                key: list(value) if isinstance(value, tuple) else value
                for key, value in span.attributes.items()
            },
            [(event.name, event.timestamp, dict(event.attributes)) for event in span.events],
            [link.context.span_id for link in span.links],
        )

    assert len(provider_exporter.get_finished_spans()) == 2
    assert list(map(extract_fields, provider_exporter.get_finished_spans())) == list(
        map(extract_fields, journal_exporter.get_finished_spans())
    )


def test_otel_sdk_disabled_suppresses_provider_spans(monkeypatch):
    provider, exporter = create_recording_provider()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    tracing = ProviderTracing(provider, load_settings())
    run, span = start_run(tracing)
    tracing.end_span(span, run, build_run_end(), [], run)
    assert run.trace
    assert exporter.get_finished_spans() == ()


def test_ratio_sampling_matches_sdk(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.3")
    sampler = Sampler()
    sdk_sampler = TraceIdRatioBased(0.3)
    for trace_id in (random.Random(seed).getrandbits(128) for seed in range(200)):
        assert (
            sampler.should_sample(trace_id, True)
            == sdk_sampler.should_sample(None, trace_id, "").decision.is_sampled()
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_SAMPLER", "sometimes"),
        *(("OTEL_TRACES_SAMPLER_ARG", value) for value in ("10%", "10", "-1")),
    ],
)
def test_invalid_sampler_warns_and_samples_every_run(name, value, monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv(name, value)
    assert start_run(JournalTracing(Settings()))[0].sampled
    assert Sampler().should_sample(2**64 - 1, None)
    assert capsys.readouterr().err.count(f"{name} is ignored") == 1
