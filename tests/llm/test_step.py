import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import MagicMock

import pytest

from agentwatch import BudgetExceeded, bind, configure, current_run, guard, watch_llm, watch_loop, watch_tool
from agentwatch._core.guard_operation import SimpleGuardSpec
from agentwatch._guard_protocol import Guard
from tests.support.clients import HELLO
from tests.support.model_server import Reply

REPLY = Reply("One two three.", input_tokens=50, output_tokens=10)
STREAM_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
GEMINI = {
    "model_version": "gemini-2.5-flash",
    "candidates": [{"content": {"parts": [{"text": "Hi"}]}}],
    "usage_metadata": {"prompt_token_count": 7, "candidates_token_count": 3},
}


def iterate_texts(stream):
    return (chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)


def stream_texts(model):
    yield from iterate_texts(model.create_completion(**STREAM_WITH_USAGE))


def call_in_with_step(model):
    with watch_llm("think") as step:
        step.output(response := model.create_completion())
        step.usage(input_tokens=response.usage.prompt_tokens, output_tokens=response.usage.completion_tokens)


def open_stream_in_with_step(model):
    with watch_llm("think"):
        stream = model.create_completion(**STREAM_WITH_USAGE)
    list(stream)


def call_through_stream_manager(model):
    with watch_llm(
        lambda: model.anthropic.messages.stream(model="m", messages=HELLO, max_tokens=9)
    )() as stream:
        stream.until_done()


def call_under_inner_guard(model):
    @watch_llm
    def query_model():
        with guard.budget(llm_calls=1):
            return model.create_completion()

    query_model()


def call_in_task(model):
    @watch_llm
    async def query_model(client):
        return await asyncio.create_task(
            client.chat.completions.create(model="m", messages=HELLO, **STREAM_WITH_USAGE)
        )

    async def read_stream():
        async with model.create_async_openai() as client:
            return [chunk async for chunk in await query_model(client)]

    asyncio.run(read_stream())


NESTED_CALLS = {
    "returns the response": lambda model: watch_llm(model.create_completion)(),
    "returns the text": lambda model: watch_llm(
        lambda: model.create_completion().choices[0].message.content
    )(),
    "three nested steps": lambda model: watch_llm(lambda: watch_llm(model.create_completion)())(),
    "reads a stream": lambda model: watch_llm(
        lambda: "".join(iterate_texts(model.create_completion(**STREAM_WITH_USAGE)))
    )(),
    "returns a stream": lambda model: list(watch_llm(model.create_completion)(**STREAM_WITH_USAGE)),
    "returns a stream's texts": lambda model: list(
        watch_llm(lambda: iterate_texts(model.create_completion(**STREAM_WITH_USAGE)))()
    ),
    "returns a lazy stream": lambda model: list(watch_llm(lambda: stream_texts(model))()),
    "is a generator": lambda model: list(watch_llm(stream_texts)(model)),
    **{
        f.__name__: f
        for f in (call_in_with_step, open_stream_in_with_step, call_through_stream_manager, call_in_task)
    },
}


class ResponseObserver(Guard):
    def __init__(self):
        self.answers = []

    def after_step(self, step):
        if step.kind == "llm":
            self.answers.append((step.answer, step.tool_calls))


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("nesting", NESTED_CALLS)
def test_nested_views_of_call_merge_into_one_step(model, stored, nesting, timeout):
    model.script = [REPLY]
    observer = ResponseObserver()
    with (
        watch_loop("agent") as run,
        guard.budget(1, llm_calls=1, usd=1),
        SimpleGuardSpec("", lambda: observer),
    ):
        guard.timeout(timeout)(NESTED_CALLS[nesting])(model) if timeout else NESTED_CALLS[nesting](model)
        assert (run.cycles, run.usage.tokens, run.usage.calls, run.usage.estimated_calls) == (1, 60, 1, 0)
        assert current_run() is run
    (step,) = stored().steps
    assert (step.status, step.end.llm.model, step.end.llm.usage.usd) == ("ok", "m", pytest.approx(0.00018))
    assert [event.kind for event in step.events] == ["attempt"]
    assert observer.answers == [("One two three.", [])]


@pytest.mark.parametrize(
    "nesting",
    [call_under_inner_guard, lambda model: watch_llm(lambda: watch_tool(model.create_completion)())()],
)
def test_call_under_intermediate_guard_or_tool_is_billed_once(model, nesting):
    model.script = [REPLY]
    with watch_loop("agent") as run, guard.budget(1, tokens=1000):
        nesting(model)
    assert (run.cycles, run.usage.tokens, run.usage.calls) == (1, 60, 1)


@pytest.mark.parametrize("limit", [{"n": 3}, {"llm_calls": 3}, {"tokens": 180}])
def test_sequential_inner_calls_are_counted_and_capped(model, stored, limit):
    model.script = [REPLY]

    @watch_llm
    def query_model():
        while True:
            model.create_completion()

    with pytest.raises(BudgetExceeded), watch_loop("agent"), guard.budget(**limit):
        query_model()
    assert (len(model.requests), stored().usage.tokens, stored().usage.calls) == (3, 180, 3)


def test_concurrent_inner_calls_are_counted(model):
    model.script = [REPLY]

    @watch_llm
    def query_model():
        with ThreadPoolExecutor() as pool:
            return [job.result() for job in [pool.submit(bind(model.create_completion)) for _ in range(5)]][
                -1
            ]

    with watch_loop("agent") as run, guard.budget(usd=1):
        query_model()
    assert (run.cycles, run.usage.tokens, run.usage.calls) == (5, 300, 5)


def test_unobserved_second_provider_is_counted(model):
    model.script = [REPLY]
    with watch_loop("agent") as run:
        watch_llm(lambda: model.create_completion() and GEMINI)()
    assert (run.usage.tokens, run.usage.calls) == (70, 2)


def test_usage_is_parsed_from_result_or_chunks(stored):
    def generate_chunks():
        yield GEMINI

    with watch_loop("agent"):
        watch_llm(lambda: GEMINI)()
        list(watch_llm(generate_chunks)())
        list(watch_llm(lambda: iter([GEMINI]))())
    for step in stored().steps:
        assert (step.end.llm.usage.tokens, step.end.llm.provider, step.end.output) == (10, "google", "Hi")
        assert step.end.llm.usage.usd > 0
    assert stored().usage.calls == 3


def test_reported_usage_is_priced_by_step_model(model, stored):
    with watch_loop("agent"), watch_llm(model="m") as step:
        step.usage(input_tokens=1000, output_tokens=100)
        step.output("Hi", tool_calls=["a", ("b", {"x": 1}), {"function": {"name": "c", "arguments": "{}"}}])
    call = stored().steps[0].end.llm
    assert (call.usage.usd, call.tool_calls) == (pytest.approx(0.0028), ["a", "b", "c"])


def test_reported_cost_overrides_client_cost(model):
    model.script = [REPLY]
    with watch_loop("agent") as run, guard.budget(usd=1), watch_llm() as step:
        model.create_completion(model="no-such-model")
        step.usage(usd=0.25)
    assert (run.usage.tokens, run.usage.usd, run.usage.calls, run.usage.unpriced_calls) == (60, 0.25, 1, 0)


def test_stream_outside_run_is_recorded_without_leaking_run(stored):
    stream = watch_llm(lambda: iter(["a", "b"]))()
    assert current_run() is None
    assert list(stream) == ["a", "b"]
    assert current_run() is None
    assert (stored().status, stored().steps[0].end.output) == ("finished", "ab")


def test_mock_result_is_not_treated_as_stream():
    response = MagicMock()
    with watch_loop("agent"):
        assert watch_llm(lambda: response)() is response


@pytest.mark.expects_internal_error
def test_unreadable_result_is_returned(stored):
    class UnreadableResponse:
        @property
        def model(self):
            raise RuntimeError

    with watch_loop("agent"):
        assert isinstance(watch_llm(lambda: UnreadableResponse())(), UnreadableResponse)
    assert stored().steps[0].status == "ok"


def test_async_calls_behind_sync_wrapper_wait_for_reservations(model):
    model.script = lambda request: f"Answer {request.number}"

    async def run_agent():
        async with model.create_async_openai() as client, watch_loop("agent"), guard.budget(usd=1):
            query_model = watch_llm(client.chat.completions.create, reserve_usd=0.3)
            await asyncio.gather(*[query_model(model="m", messages=HELLO) for _ in range(10)])

    asyncio.run(run_agent())
    assert len(model.requests) == 10


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic_server_calls_are_priced_by_own_model(stored, streamed):
    configure(
        prices={
            "m": {"input": 1, "output": 1, "context_window": 1000},
            "advisor": {"input": 10, "output": 10},
        }
    )
    usage = {"input_tokens": 90, "output_tokens": 10}
    iterations = [
        {"type": "compaction", "input_tokens": 900, "output_tokens": 100},
        {"type": "advisor_message", "model": "advisor", "input_tokens": 150, "output_tokens": 50},
        {"type": "message", **usage},
    ]
    events = [
        {"type": "message_start", "message": {"model": "m", "usage": usage}},
        {"type": "message_delta", "usage": {"output_tokens": 10, "iterations": iterations}},
    ]
    with watch_loop("agent"):
        response = {"model": "m", "usage": usage | {"iterations": iterations}}
        list(watch_llm(lambda: iter(events) if streamed else response)())
    call = stored().steps[0].end.llm
    assert (call.usage.tokens, call.usage.usd, call.context_share) == (1300, pytest.approx(0.0031), 0.1)


def test_cached_response_is_priced_by_last_model(model):
    query_model = watch_llm(cache(lambda: model.create_completion().choices[0].message.content))
    with watch_loop("agent") as run, guard.budget(usd=1):
        for _ in range(3):
            query_model()
    assert (run.usage.calls, run.usage.estimated_calls, run.usage.unpriced_calls) == (3, 2, 0)


def test_inner_call_rate_delay_is_excluded_from_outer_timeout(model):
    model.create_completion()  # a client's first call is slow
    query_model = watch_llm(lambda: [model.create_completion(), model.create_completion()])
    with watch_loop("agent"), guard.rate(1, per=1.6, key="two calls"), guard.timeout(1.5):
        assert len(query_model()) == 2
