import pytest

from agentwatch import BudgetExceeded, guard, watch_llm, watch_loop, watch_tool
from tests.support.model_server import Reply

pytestmark = pytest.mark.usefixtures("backend")


@watch_tool
def fetch_host(host):
    return host


def create_hourly_limit(calls, **options):
    return guard.rate(calls, per=3600, burst=True, **{"name": "api"} | options)


def is_delayed(call):
    """Return whether `call` is still waiting when a short time budget expires."""
    try:
        with guard.budget(seconds=0.4):
            call()
    except BudgetExceeded:
        return True
    return False


def test_limit_outlives_run_and_nested_guards_count_once():
    @watch_loop
    def run_agent():
        with create_hourly_limit(2), create_hourly_limit(2):
            fetch_host("a")

    assert [is_delayed(run_agent) for _ in range(3)] == [False, False, True]


def test_tools_with_one_limit_name_share_limit():
    search, read, other = (
        create_hourly_limit(1, name=name)(watch_tool(lambda: None, name=tool))
        for name, tool in [("api", "search"), ("api", "read"), ("other", "write")]
    )
    with watch_loop("agent"):
        assert [is_delayed(call) for call in (search, other, read)] == [False, False, True]


def test_each_key_has_separate_limit_and_is_not_stored(store):
    with watch_loop("agent"), create_hourly_limit(1, key=lambda name, arguments: arguments["host"]):
        hosts = "a.example", "b.example", "a.example"
        assert [is_delayed(lambda host=host: fetch_host(host)) for host in hosts] == [False, False, True]
    assert not any("example" in path.name + path.read_text() for path in store.glob("limits/*"))


def test_permit_of_refused_call_is_released():
    with watch_loop("agent"), create_hourly_limit(1):
        with pytest.raises(BudgetExceeded), guard.budget(tool_calls=0, name="none"):
            fetch_host("a")
        assert not is_delayed(lambda: fetch_host("a"))


def test_rate_limit_counts_nested_call_once_and_each_retry(model):
    model.script = [Reply(status=503), "Hi"]
    with watch_loop("agent"), create_hourly_limit(3), guard.retry(initial=0):
        watch_llm(model.create_completion)()
        watch_llm(create_hourly_limit(3)(model.create_completion))()
        assert is_delayed(model.create_completion)
    assert len(model.requests) == 3
