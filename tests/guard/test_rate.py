import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentwatch import BudgetExceeded, bind, guard, watch_llm, watch_loop, watch_tool
from agentwatch.guard._rate import KeyedRateLimiter, RateLimit
from tests.support.model_server import Reply


@watch_tool
def fetch_host(host):
    return host


def is_delayed(call):
    """Return whether `call` is still waiting when a short time budget expires."""
    try:
        with guard.budget(seconds=0.3):
            call()
    except BudgetExceeded:
        return True
    return False


@given(st.integers(1, 5), st.booleans(), st.lists(st.floats(0, 3), max_size=30))
def test_limiter_respects_rate_and_bounds_delay(calls, burst, gaps):
    now = 100.0
    start_times = []
    limiter = KeyedRateLimiter(RateLimit(calls, 2, burst))
    for gap in gaps:
        now += gap
        delay = limiter.get_delay("key", now)
        assert 0 <= delay <= (2 if burst else 2 / calls) + 1e-5
        now += delay and delay + 1e-6
        assert limiter.get_delay("key", now) == 0
        limiter.acquire_permit("key", now)
        start_times.append(now)
    assert all(later - earlier >= 2 for earlier, later in zip(start_times, start_times[calls:], strict=False))


def test_idle_keys_are_evicted():
    limiter = KeyedRateLimiter(RateLimit(1, 1, False))
    for now in range(1000):
        limiter.acquire_permit(now, now)
    assert len(limiter._expiry_times) < 100
    assert limiter.get_delay(999, 999) > 0


@pytest.mark.parametrize("concurrency", ["threads", "tasks"])
def test_concurrent_calls_are_evenly_spaced(concurrency):
    @watch_tool
    async def fetch_host_async(host):
        return host

    async def gather_calls():
        return await asyncio.gather(*map(fetch_host_async, range(6)))

    start_time = time.monotonic()
    with watch_loop("agent"), guard.rate(20, per=1), ThreadPoolExecutor() as pool:
        results = (
            asyncio.run(gather_calls()) if concurrency == "tasks" else pool.map(bind(fetch_host), range(6))
        )
        assert list(results) == list(range(6))
    assert time.monotonic() - start_time >= 0.25


def test_limit_outlives_run_and_nested_guards_count_once():
    @watch_loop
    def run_agent():
        with guard.rate(2, per=3600, burst=True), guard.rate(2, per=3600, burst=True):
            fetch_host("a")

    assert [is_delayed(run_agent) for _ in range(3)] == [False, False, True]


def test_each_key_has_separate_limit():
    with watch_loop("agent"), guard.rate(1, per=3600, key=lambda name, arguments: arguments["host"]):
        assert [is_delayed(lambda host=host: fetch_host(host)) for host in "aba"] == [False, False, True]


def test_only_option_and_stacking_select_steps():
    search = guard.rate(1, per=3600)(watch_tool(lambda: fetch_host("a"), name="search"))
    with watch_loop("agent"), guard.rate(1, per=3600, only="llm"):
        assert [is_delayed(call) for call in (search, lambda: fetch_host("b"), search)] == [
            False,
            False,
            True,
        ]


def test_rate_limit_counts_nested_call_once_and_each_retry(model):
    model.script = [Reply(status=503), "Hi"]
    with watch_loop("agent"), guard.rate(3, per=3600, burst=True), guard.retry(initial=0):
        watch_llm(model.create_completion)()
        watch_llm(model.create_completion)()
        assert is_delayed(model.create_completion)
    assert len(model.requests) == 3


@pytest.mark.parametrize("options", [{"calls": 0}, {"per": 0}, {"key": 3}, {"only": "tools"}, {"burst": 5}])
def test_invalid_option_is_rejected_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        guard.rate(**{"calls": 1} | options)
