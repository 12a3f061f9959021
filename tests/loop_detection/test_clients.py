"""Tests of real LLM clients against a scripted server, with no watched tool."""

import anthropic
import openai
import pytest

from agentwatch import LoopDetected, watch_llm, watch_loop
from agentwatch._diagnosis.run_loops import detect_loops
from tests.support.model_server import ModelServer, Reply


def make_openai_chat_turn(server):
    sdk = openai.OpenAI(base_url=server.openai_url, api_key="test")

    def run_turn(history, result):
        message = sdk.chat.completions.create(model="gpt-4o", messages=history).choices[0].message
        history.append(message)
        history.extend(
            {"role": "tool", "tool_call_id": call.id, "content": result} for call in message.tool_calls or ()
        )

    return run_turn


def make_openai_responses_turn(server):
    sdk = openai.OpenAI(base_url=server.openai_url, api_key="test")

    def run_turn(history, result):
        output = sdk.responses.create(model="gpt-4o", input=history).output
        history.extend(output)
        calls = [item for item in output if item.type == "function_call"]
        history.extend(
            {"type": "function_call_output", "call_id": call.call_id, "output": result} for call in calls
        )

    return run_turn


def make_anthropic_turn(server):
    sdk = anthropic.Anthropic(base_url=server.env["ANTHROPIC_BASE_URL"], api_key="test")

    def run_turn(history, result):
        content = sdk.messages.create(model="claude-sonnet-4-5", max_tokens=100, messages=history).content
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result}
            for call in content
            if call.type == "tool_use"
        ]
        history.extend(
            [{"role": "assistant", "content": content}, {"role": "user", "content": results or "go on"}]
        )

    return run_turn


def run_agent(run_turn, results, is_wrapped):
    history = [{"role": "user", "content": "Fix it."}]
    with watch_loop("agent"):
        for result in results:
            if is_wrapped:
                with watch_llm("think"):
                    run_turn(history, result)
            else:
                run_turn(history, result)


def reply_with_read_call(request):
    return Reply(f"Thought {request.number}", tool_calls=[("read", {"path": "a.py"})])


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "make_turn", [make_openai_chat_turn, make_openai_responses_turn, make_anthropic_turn]
)
class TestUnwatchedTools:
    def test_repeated_tool_result_halts(self, make_turn, is_wrapped, stored):
        with ModelServer(reply_with_read_call) as server, pytest.raises(LoopDetected) as caught:
            run_agent(make_turn(server), ["the same"] * 20, is_wrapped)
        assert (caught.value.pattern, caught.value.details["tools"], len(server.requests)) == (
            "repeat",
            ["read"],
            5,
        )
        assert [(loop.pattern, loop.halted_at) for loop in detect_loops(stored())] == [("repeat", 6)]

    def test_new_tool_results_do_not_halt(self, make_turn, is_wrapped):
        with ModelServer(reply_with_read_call) as server:
            run_agent(make_turn(server), [f"page {n}" for n in range(8)], is_wrapped)
        assert len(server.requests) == 8

    @pytest.mark.parametrize(
        ("text", "pattern"), [("", "blank_answer"), ("I am working on it.", "repeated_answer")]
    )
    def test_blank_or_repeated_response_halts(self, make_turn, is_wrapped, text, pattern):
        with ModelServer([text]) as server, pytest.raises(LoopDetected) as caught:
            run_agent(make_turn(server), [""] * 20, is_wrapped)
        assert caught.value.pattern == pattern and len(server.requests) <= 6
