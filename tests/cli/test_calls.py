import time

import openai

from agentwatch import guard, history, watch_llm, watch_loop
from agentwatch._records import Failure
from tests.support.journals import DAY, Journal, run_command_in_process
from tests.support.model_server import ModelServer, Reply


def list_outcomes(**filters):
    return [(call.seq, call.attempt, call.status, call.http_status) for call in history.calls(**filters)]


def test_client_retries_are_listed_as_attempts(cli):
    rate_limit_reply = Reply("Slow down", status=429, headers={"retry-after-ms": "1"})
    with ModelServer([rate_limit_reply, Reply("Done.", input_tokens=1000)]) as server, watch_loop("agent"):
        client = openai.OpenAI(base_url=server.openai_url, api_key="test")
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])
        client.close()
    second, first = cli("calls", "--json")
    assert (first["status"], first["http_status"], first["cost_usd"]) == ("error", 429, None)
    assert (second["attempt"], second["status"], second["usage"]["input_tokens"]) == (2, "ok", 1000)
    assert list_outcomes(status=429, model="gpt-4o") == [(1, 1, "error", 429)]


def test_guard_retries_are_listed_as_attempts():
    responses = iter([ConnectionResetError("reset"), "fine"])

    @watch_llm(model="local")
    def call_model():
        if isinstance(response := next(responses), Exception):
            raise response
        return response

    with watch_loop("agent"), guard.retry(initial=0.001):
        call_model()
    assert list_outcomes() == [(1, 2, "ok", None), (1, 1, "error", None)]
    assert [call.error for call in history.calls(status="connection")] == ["reset"]


def test_attempt_without_response_is_listed(store):
    run = Journal(store).start_run()
    seq = run.open("think", "llm")
    run.add_event("attempt", seq, status=503, seconds=0)
    assert list_outcomes() == [(1, 2, "open", None), (1, 1, "error", 503)]
    run.close(seq, "timeout", error=Failure("StepTimeout", "timeout"))
    assert list_outcomes() == [(1, 2, "timeout", None), (1, 1, "error", 503)]


def test_filters_select_matching_calls(store, capsys):
    journal = Journal(store)
    old = journal.start_run(at=time.time_ns() - 3 * DAY)
    old.add_llm_call("big-old", "other", seconds=30)
    run = journal.start_run(at=time.time_ns() - DAY)
    run.add_llm_call("big-new", seconds=2)
    run.add_step()
    journal.start_run(parent=run).add_llm_call(
        "small", status="error", error=Failure("Down", "outage", http_status=503)
    )

    def list_models(**filters):
        return [call.model for call in history.calls(**filters)]

    assert list_models() == ["small", "big-new", "big-old"]
    assert (
        list_models(limit=2)
        == list_models(since="2d")
        == list_models(run=run.id)
        == list_models(provider="ACME")
        == ["small", "big-new"]
    )
    assert (
        list_models(status="error") == list_models(status="5xx") == list_models(status="outage") == ["small"]
    )
    assert list_models(status="ok") == list_models(model="big") == ["big-new", "big-old"]
    assert list_models(slower_than=10) == list_models(until="2d") == ["big-old"]
    out = run_command_in_process(capsys, "calls")[1]
    assert "503 outage" in out and "3 attempts: 2 ok, 1 outage" in out
