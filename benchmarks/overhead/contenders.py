"""Sets each tracer up as its own docs say, exporting to a loopback sink, behind one interface."""

import functools
import inspect
import os
import sys
from collections import namedtuple
from contextlib import contextmanager

# run(): a context manager; tool: a decorator; block(arguments, function): the `with` form of a tool call;
# plain_run(): as `run`, without the guards that only agentwatch has
Tracer = namedtuple("Tracer", "run tool block flush plain_run", defaults=[None])


@sys.addaudithook
def _reject_remote_hosts(event, arguments):
    """Refuse lookups of other hosts, in case a peer sends telemetry although it is disabled."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"The benchmark allows only 127.0.0.1, not {arguments[0]}")


def _create_provider(sink):
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider()
    if sink:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{sink}/v1/traces")))
    return provider


def create_agentwatch_tracer(sink, *, own_provider=False, **settings):
    from agentwatch import configure, flush, guard, watch_loop, watch_tool

    route = {"tracer_provider": _create_provider(sink)} if own_provider else {"endpoint": sink}
    configure(**route, **settings)

    @contextmanager
    def enter_run():
        with watch_loop("agent"), guard.budget(10**9), guard.failures(3), guard.retry():
            yield

    def call_in_block(arguments, function):
        with watch_tool("tool", input=arguments) as step:
            step.output(function(**arguments))

    return Tracer(enter_run, watch_tool, call_in_block, flush, lambda: watch_loop("agent"))


def create_bare_span_tracer(sink):
    """The OpenTelemetry SDK alone: a span with no payload."""
    provider = _create_provider(sink)
    tracer = provider.get_tracer("benchmark")

    def decorate_tool(function):
        if not inspect.isgeneratorfunction(function):
            return tracer.start_as_current_span("tool")(function)

        def trace_generator(*args, **kwargs):
            with tracer.start_as_current_span("tool"):
                yield from function(*args, **kwargs)

        return trace_generator

    def call_in_block(arguments, function):
        with tracer.start_as_current_span("tool"):
            function(**arguments)

    return Tracer(
        lambda: tracer.start_as_current_span("agent"), decorate_tool, call_in_block, provider.force_flush
    )


def create_traceloop_tracer(sink):
    os.environ.update(TRACELOOP_TELEMETRY="false", TRACELOOP_METRICS_ENABLED="false")
    from opentelemetry import trace
    from traceloop.sdk import Traceloop
    from traceloop.sdk.decorators import tool

    if sink:
        route = {"api_endpoint": sink}
    else:  # it has no mode without an exporter
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        route = {"exporter": InMemorySpanExporter()}
    Traceloop.init("benchmark", telemetry_enabled=False, instruments=set(), **route)
    provider = trace.get_tracer_provider()
    return Tracer(
        lambda: provider.get_tracer("benchmark").start_as_current_span("agent"),
        tool(),
        None,
        provider.force_flush,
    )


def create_logfire_tracer(sink):
    if sink:
        os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{sink}/v1/traces"
    import logfire

    logfire.configure(send_to_logfire=False, console=False, metrics=False, inspect_arguments=False)

    def call_in_block(arguments, function):
        with logfire.span("tool", **arguments) as span:
            span.set_attribute("result", function(**arguments))

    tool = logfire.instrument("tool", record_return=True, allow_generator=True)
    return Tracer(lambda: logfire.span("agent"), tool, call_in_block, logfire.force_flush)


def create_langfuse_tracer(sink):
    from langfuse import Langfuse, observe

    route = {"base_url": sink} if sink else {"base_url": "http://127.0.0.1", "tracing_enabled": False}
    client = Langfuse(public_key="public", secret_key="secret", **route)

    def call_in_block(arguments, function):
        with client.start_as_current_observation(name="tool", as_type="tool", input=arguments) as span:
            span.update(output=function(**arguments))

    return Tracer(
        lambda: client.start_as_current_observation(name="agent"),
        observe(as_type="tool"),
        call_in_block,
        client.flush,
    )


def create_langsmith_tracer(sink):
    os.environ.update(
        LANGSMITH_TRACING="true" if sink else "false",
        LANGSMITH_ENDPOINT=sink or "http://127.0.0.1",
        LANGSMITH_API_KEY="key",
    )
    from langsmith import Client, trace, traceable

    client = Client() if sink else None
    # Its sender threads stop for good once they count too few references to the client.
    create_langsmith_tracer.references = [client] * 100

    def call_in_block(arguments, function):
        with trace("tool", "tool", inputs=arguments, client=client) as run:
            run.end(outputs={"result": function(**arguments)})

    tool = traceable(run_type="tool", client=client)
    return Tracer(
        lambda: trace("agent", client=client), tool, call_in_block, lambda: client.flush(timeout=30)
    )


OURS = {
    "agentwatch": create_agentwatch_tracer,
    "with content": functools.partial(create_agentwatch_tracer, export_content=True),
    "own provider": functools.partial(create_agentwatch_tracer, own_provider=True),
}
PEERS = {
    "traceloop": create_traceloop_tracer,
    "logfire": create_logfire_tracer,
    "langfuse": create_langfuse_tracer,
    "langsmith": create_langsmith_tracer,
}
ALL = OURS | PEERS | {"bare span": create_bare_span_tracer}
