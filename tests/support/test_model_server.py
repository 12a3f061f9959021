import anthropic
import openai
import pytest

from tests.support.model_server import ModelServer, Reply

MESSAGES = [{"role": "user", "content": "hi"}]
REPLY = Reply(
    "Two at once.", [("a", {"x": 1}), ("b", {})], input_tokens=30, output_tokens=7, cached_tokens=20
)


@pytest.fixture
def server():
    with ModelServer([REPLY]) as server:
        yield server


def test_streamed_response_equals_non_streamed_response(server):
    with openai.OpenAI(base_url=server.openai_url, api_key="test") as client:
        options = {"include_usage": True}
        with client.chat.completions.stream(model="m", messages=MESSAGES, stream_options=options) as stream:
            streamed = stream.get_final_completion()
        for chat in (streamed, client.chat.completions.create(model="m", messages=MESSAGES)):
            assert chat.choices[0].message.content == "Two at once."
            assert [call.function.arguments for call in chat.choices[0].message.tool_calls] == [
                '{"x": 1}',
                "{}",
            ]
            assert chat.usage.prompt_tokens == 30
        with client.responses.stream(model="m", input="hi") as stream:
            streamed = stream.get_final_response()
        for response in (streamed, client.responses.create(model="m", input="hi")):
            assert (response.output_text, response.output[2].name) == ("Two at once.", "b")
    with anthropic.Anthropic(base_url=server.anthropic_url, api_key="test") as client:
        with client.messages.stream(model="m", messages=MESSAGES, max_tokens=9) as stream:
            streamed = stream.get_final_message()
        for message in (streamed, client.messages.create(model="m", messages=MESSAGES, max_tokens=9)):
            assert (message.content[0].text, message.content[1].input) == ("Two at once.", {"x": 1})
            assert (message.usage.input_tokens, message.usage.output_tokens) == (10, 7)
    assert [request.text for request in server.requests] == ["hi"] * 6


def test_tool_call_without_result_is_rejected(server):
    with openai.OpenAI(base_url=server.openai_url, api_key="test") as client:
        message = client.chat.completions.create(model="m", messages=MESSAGES).choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
        client.chat.completions.create(model="m", messages=[*MESSAGES, message, *results])
        assert server.requests[-1].tool_results == ["ok", "ok"]
        for history in ([message, results[0]], [message, *MESSAGES, *results], results):
            with pytest.raises(openai.BadRequestError):
                client.chat.completions.create(model="m", messages=history)
        with pytest.raises(openai.BadRequestError):
            client.responses.create(model="m", input=client.responses.create(model="m", input="hi").output)
    with anthropic.Anthropic(base_url=server.anthropic_url, api_key="test") as client:
        content = client.messages.create(model="m", messages=MESSAGES, max_tokens=9).content
        results = [{"type": "tool_result", "tool_use_id": block.id, "content": "ok"} for block in content[1:]]
        history = [*MESSAGES, {"role": "assistant", "content": content}]
        note = {"type": "text", "text": "note"}
        client.messages.create(
            model="m", max_tokens=9, messages=[*history, {"role": "user", "content": [*results, note]}]
        )
        with pytest.raises(anthropic.BadRequestError):
            client.messages.create(
                model="m", max_tokens=9, messages=[*history, {"role": "user", "content": [note, *results]}]
            )
    assert len(server.rejected) == 5
