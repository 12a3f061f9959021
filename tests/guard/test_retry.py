import asyncio
from random import Random

import pytest

from agentwatch import StepTimeout, guard, watch_llm, watch_loop, watch_tool
from agentwatch.guard._retry import RetryPolicy
from tests.support.agents import create_counted_step, create_llm, create_raising_body, create_tool


def create_failing_function(failure_count, error=ConnectionError):
    errors = [error() for _ in range(failure_count)]

    def run_attempt(*_):
        if errors:
            raise errors.pop()
        return "done"

    return run_attempt


def test_llm_call_is_retried_within_one_step(stored):
    call_llm = create_llm(create_failing_function(2))
    with watch_loop("agent"), guard.retry(initial=0.001):
        assert call_llm() == "done"
    (step,) = stored().steps
    assert [(event.kind, event.details["attempt"]) for event in step.events] == [("retry", 1), ("retry", 2)]


def test_last_error_is_raised_unchanged():
    call_llm = create_llm(create_raising_body(ConnectionError))
    with pytest.raises(ConnectionError), watch_loop("agent"), guard.retry(3, initial=0.001):
        call_llm()
    assert len(call_llm.calls) == 3


@pytest.mark.parametrize(
    ("on", "calls"), [(None, 1), (KeyError, 3), ([OSError, KeyError], 3), (lambda _: True, 3)]
)
def test_non_transient_errors_are_retried_only_if_listed(on, calls):
    call_llm = create_llm(create_raising_body(KeyError))
    with pytest.raises(KeyError), watch_loop("agent"), guard.retry(3, initial=0.001, on=on):
        call_llm()
    assert len(call_llm.calls) == calls


def test_tool_is_retried_only_if_it_opts_in():
    fast_retry = guard.retry(3, initial=0.001)
    plain_tool = create_tool(body=create_raising_body(TimeoutError))
    retryable_tools = [
        create_tool(body=create_raising_body(TimeoutError), retry=True),
        create_counted_step(
            lambda function: fast_retry(watch_tool(function)), create_raising_body(TimeoutError)
        ),
        create_counted_step(
            lambda function: watch_tool(fast_retry(function)), create_raising_body(TimeoutError)
        ),
    ]
    for function in (plain_tool, *retryable_tools):
        with pytest.raises(TimeoutError), watch_loop("agent"), fast_retry:
            function()
    assert [len(function.calls) for function in (plain_tool, *retryable_tools)] == [1, 3, 3, 3]


def test_nested_retries_do_not_multiply():
    call_llm = create_llm(create_raising_body(ConnectionError))
    with pytest.raises(ConnectionError), watch_loop("agent"), guard.retry(3, initial=0.001):
        create_tool(body=call_llm, retry=True)()
    assert len(call_llm.calls) == 3


def test_each_attempt_has_separate_timeout():
    attempts = []

    @watch_llm
    async def call_llm():
        attempts.append(1)
        await asyncio.sleep(60)

    with pytest.raises(StepTimeout), watch_loop("agent"), guard.retry(2, initial=0.001), guard.timeout(0.05):
        asyncio.run(call_llm())
    assert len(attempts) == 2


def test_stream_is_retried_only_before_first_item():
    connect = create_failing_function(1)

    @watch_llm
    def generate_items():
        yield connect()
        raise ConnectionError

    items = []
    with pytest.raises(ConnectionError), watch_loop("agent"), guard.retry(initial=0.001):
        items.extend(generate_items())
    assert items == ["done"]


def test_backoff_doubles_and_keeps_jitter_at_cap():
    policy = RetryPolicy(initial=0.5, cap=30)
    random = Random(0)
    for failed_attempts, max_delay in [(1, 0.5), (2, 1), (4, 4), (20, 30), (5000, 30)]:
        delays = [policy.compute_backoff(failed_attempts, random) for _ in range(200)]
        assert 0 <= min(delays) < max_delay * 0.6 and max_delay * 0.9 < max(delays) <= max_delay


@pytest.mark.parametrize("wrap", [lambda function: function, watch_loop], ids=["directly", "in_a_child_run"])
def test_llm_step_is_not_retried_after_nested_tool_call(wrap):
    send_mail = create_tool("send_mail")
    fallback = create_llm(lambda: "spare")

    @watch_llm
    def call_llm_with_tool():
        wrap(lambda: send_mail())()
        raise ConnectionError

    with pytest.raises(ConnectionError), watch_loop("agent"), guard.retry(initial=0, fallbacks=[fallback]):
        call_llm_with_tool()
    assert (len(send_mail.calls), len(fallback.calls)) == (1, 0)


def test_llm_step_is_retried_if_nested_tool_is_retryable():
    find_item = watch_tool(lambda: "found", retry=True)
    answer = create_failing_function(1)
    with watch_loop("agent"), guard.retry(initial=0):
        assert watch_llm(lambda: answer(find_item()))() == "done"


def test_reused_exception_object_is_retried_again():
    error = ConnectionError()
    call_llm = create_llm(create_raising_body(lambda: error))
    for _ in range(2):
        with pytest.raises(ConnectionError), watch_loop("agent"), guard.retry(3, initial=0):
            call_llm()
    assert len(call_llm.calls) == 6
