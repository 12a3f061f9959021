import asyncio
import gzip
import json

import anthropic
import httpx2
import openai
import pydantic
import pytest

from agentwatch import StepTimeout, configure, guard, testing, watch_llm, watch_loop, watch_tool
from agentwatch.testing import RecordingError, ReplayMismatch
from tests.support.clients import HELLO
from tests.support.model_server import Reply

REQUEST_OPTIONS = {"model": "m", "messages": HELLO}
ANTHROPIC_OPTIONS = REQUEST_OPTIONS | {"max_tokens": 100}
KEY = "sk-proj-" + "Ab3" * 12


class City(pydantic.BaseModel):
    name: str


def read_managed_stream(model):
    with model.anthropic.messages.stream(**ANTHROPIC_OPTIONS) as stream:
        return list(stream.text_stream), stream.get_final_message()


def read_raw_lines(model):
    with model.openai.chat.completions.with_streaming_response.create(
        **REQUEST_OPTIONS, stream=True
    ) as response:
        return [json.loads(line[5:]) for line in response.iter_lines() if "{" in line]


async def make_async_calls(model):
    async with model.create_async_openai() as first, model.create_async_anthropic() as second:
        plain = await asyncio.gather(
            first.chat.completions.create(**REQUEST_OPTIONS), second.messages.create(**ANTHROPIC_OPTIONS)
        )
        chunks = [
            chunk async for chunk in await first.chat.completions.create(**REQUEST_OPTIONS, stream=True)
        ]
        async with second.messages.stream(**ANTHROPIC_OPTIONS) as stream:
            return plain, chunks, await stream.get_final_message()


CALLS = {
    "chat": lambda model: model.create_completion(),
    "chat stream": lambda model: list(model.create_completion(stream=True)),
    "half a stream": lambda model: next(iter(model.create_completion(stream=True))),
    "parse": lambda model: model.openai.chat.completions.parse(**REQUEST_OPTIONS, response_format=City),
    "raw": lambda model: model.openai.chat.completions.with_raw_response.create(**REQUEST_OPTIONS).parse(),
    "lines": read_raw_lines,
    "responses": lambda model: model.openai.responses.create(model="m", input="Hi"),
    "responses stream": lambda model: list(model.openai.responses.create(model="m", input="Hi", stream=True)),
    "messages": lambda model: model.anthropic.messages.create(**ANTHROPIC_OPTIONS),
    "messages stream": lambda model: list(model.anthropic.messages.create(**ANTHROPIC_OPTIONS, stream=True)),
    "managed stream": read_managed_stream,
    "async": lambda model: asyncio.run(make_async_calls(model)),
}


def stop_server(model):
    """Stop the server of `model`, and leave its clients open."""
    super(type(model), model).close()


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_client_calls_replay_without_server(model, call, is_watched, summarize_run, tmp_path):
    model.script = [Reply('{"name": "São Paulo de Olivença in Brazil"}')]

    def call_model():
        return CALLS[call](model)

    run_agent = watch_loop(watch_llm(call_model) if is_watched else call_model)
    result = run_agent()
    expected_summary = summarize_run()
    file = testing.save("last", tmp_path / "run.json")
    stop_server(model)
    with testing.replay(file):
        replayed = run_agent()
    assert replayed == result and type(replayed) is type(result)
    assert summarize_run() == expected_summary and expected_summary[3].usd > 0


@pytest.mark.parametrize("stream", [False, True])
def test_response_objects_are_deserialized_without_instrumentation(model, stream, summarize_run):
    configure(instrument=False)
    call_model = watch_llm(lambda: model.create_completion(stream=stream), name="think")
    run_agent = watch_loop(lambda: list(call_model()) if stream else [call_model()])
    result = run_agent()
    expected_summary = summarize_run()
    stop_server(model)
    with testing.replay("last"):
        replayed = run_agent()
    assert replayed == result and summarize_run() == expected_summary
    assert [response.to_dict() for response in replayed] == [response.to_dict() for response in result]


def test_recorded_client_calls_require_instrumentation(model, record):
    file = record(watch_loop(model.create_completion))
    configure(instrument=False)
    with pytest.raises(RecordingError, match="instrument=False"), testing.replay(file):
        pass


class Agent:
    def __init__(self, model, nudge="Go on."):
        self.model = model
        self.nudge = nudge
        self.messages = []

    @watch_llm
    def call_model(self):
        self.messages.append({"role": "user", "content": self.nudge if len(self.messages) > 2 else "Hi."})
        self.messages.append(self.model.create_completion(messages=self.messages).choices[0].message)

    @watch_loop
    def run_turns(self):
        for number in range(3):
            self.call_model()
            watch_tool(lambda number: number, name="act")(number)
        return self.messages


def test_prompt_built_inside_step_is_compared(model, record):
    model.script = lambda request: f"Answer {request.number}"
    file = record(Agent(model).run_turns)
    stop_server(model)
    with testing.replay(file):
        assert Agent(model).run_turns()[-1].content == "Answer 3"
    with pytest.raises(ReplayMismatch) as caught, testing.replay(file):
        Agent(model, "Go on, briefly.").run_turns()
    assert caught.value.seq == 5
    assert "messages[4].content\n    recorded: 'Go on.'\n    now:      'Go on, briefly.'" in str(caught.value)


def test_live_model_executes_while_tools_replay(model, record):
    model.script = lambda request: f"Answer {request.number}"
    with testing.replay(record(Agent(model).run_turns), live="call_model"):
        assert Agent(model, "Another prompt.").run_turns()[-1].content == "Answer 6"


@pytest.mark.parametrize("has_retry_guard", [False, True])
def test_client_errors_and_retries_are_reproduced(model, has_retry_guard, summarize_run, stored):
    retry_headers = {"retry-after-ms": "1"}
    model.script = [
        Reply(status=429, headers=retry_headers),
        "Fine.",
        Reply("Too long", status=400, code="bad"),
    ]

    @watch_loop
    def run_agent():
        with guard.retry(initial=0.001) if has_retry_guard else guard.failures(9):
            answer = model.create_completion()
            with pytest.raises(anthropic.BadRequestError) as caught:
                model.anthropic.messages.create(**ANTHROPIC_OPTIONS)
        return answer, caught.value.body, str(caught.value), caught.value.response.status_code

    result = run_agent()
    expected_summary = summarize_run()
    events = [event.kind for event in stored().events]
    stop_server(model)
    with testing.replay("last"):
        assert run_agent() == result
    assert summarize_run() == expected_summary and [event.kind for event in stored().events] == events


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize(
    ("reply", "stream", "error"),
    [
        (Reply("a b c d", silent_after=0), False, StepTimeout),
        (Reply("a b c d", silent_after=3), True, StepTimeout),
        (Reply("a b c d", drop_after=0), False, openai.APIConnectionError),
        (Reply("a b c d", drop_after=3), True, Exception),
        (Reply("a b c d", error_after=3), True, openai.APIError),
    ],
)
def test_timeouts_and_broken_streams_replay(model, reply, stream, error, is_watched, summarize_run):
    model.openai.max_retries = 0
    list(model.create_completion(stream=True))  # completes the imports before the timeout starts
    model.script = [reply]

    def call_model():
        return model.create_completion(stream=stream)

    @watch_loop
    def run_agent(timeout):
        chunks = []
        with guard.timeout(timeout), pytest.raises(error) as caught:
            chunks.extend((watch_llm(call_model) if is_watched else call_model)())
        return chunks, type(caught.value)

    result = run_agent(0.4 if error is StepTimeout else 60)
    expected_summary = summarize_run()
    stop_server(model)
    with testing.replay("last"):
        assert run_agent(3600) == result
    assert summarize_run() == expected_summary


def test_fallback_replays(model, summarize_run):
    model.script = [Reply(status=503)]

    @watch_loop
    def run_agent():
        with guard.retry(2, initial=0.001, fallbacks=[lambda: "from elsewhere"]):
            return watch_llm(lambda: model.create_completion(), name="think")()

    result = run_agent()
    expected_summary = summarize_run()
    stop_server(model)
    with testing.replay("last"):
        assert run_agent() == result == "from elsewhere"
    assert summarize_run() == expected_summary


def test_unwatched_request_is_blocked_on_open_connection(model, record):
    file = record(watch_loop(model.create_completion))
    requests = len(model.requests)
    with pytest.raises(ReplayMismatch, match="tried to reach"), testing.replay(file):
        model.create_completion()
    assert len(model.requests) == requests


def test_secrets_in_compressed_streams_headers_and_errors_are_not_stored(record, store):
    def handle_request(request):
        headers = {"set-cookie": "session=cookie12345", "content-encoding": "gzip"}
        if not json.loads(request.content).get("stream"):
            body = gzip.compress(json.dumps({"error": {"message": f"Bad key {KEY}"}}).encode())
            return httpx2.Response(401, headers=headers, content=iter([body]))
        deltas = ["Use ", KEY[:5], KEY[5:30], KEY[30:], " now"]
        events = [{"choices": [{"index": 0, "delta": {"content": delta}}]} for delta in deltas]
        body = gzip.compress("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())
        return httpx2.Response(
            200, headers=headers | {"content-type": "text/event-stream"}, content=iter([body])
        )

    http = httpx2.Client(transport=httpx2.MockTransport(handle_request))
    client = openai.OpenAI(base_url="http://127.0.0.1:9", api_key="clientkey12345", http_client=http)

    @watch_tool
    def call_client():
        client.chat.completions.create(**REQUEST_OPTIONS)

    @watch_loop
    def run_agent():
        with pytest.raises(openai.AuthenticationError) as caught:
            call_client()
        chunks = client.chat.completions.create(**REQUEST_OPTIONS, stream=True)
        return caught.value.response.status_code, "".join(chunk.choices[0].delta.content for chunk in chunks)

    file = record(run_agent)
    stored_text = b"".join(path.read_bytes() for path in [file, *store.rglob("*.jsonl")]).decode()
    assert not [secret for secret in ("Ab3Ab3", "cookie12345", "clientkey12345") if secret in stored_text]
    with testing.replay(file):
        assert run_agent() == (401, "Use [masked] now")


def test_long_chat_history_is_deduplicated(model, store, record):
    def build_text(number):
        return " ".join(f"w{number * 1000 + index}" for index in range(120))

    model.script = lambda request: build_text(request.number)

    @watch_loop
    def run_chat():
        messages = []
        for turn in range(220):
            messages.append({"role": "user", "content": build_text(500 + turn)})
            answer = model.openai.post(
                "/chat/completions", body={"model": "m", "messages": messages}, cast_to=object
            )
            messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        return messages

    result = run_chat()
    file = record(lambda: None)
    assert len(json.dumps(result)) > 400_000
    assert sum(path.stat().st_size for path in store.rglob("*") if path.is_file()) < 2e6
    assert file.stat().st_size < 2e6
    stop_server(model)
    with testing.replay(file):
        assert run_chat() == result


def test_with_step_executes_and_nested_client_calls_replay(model, summarize_run):
    @watch_loop
    def run_agent():
        with watch_llm("think") as step:
            answers = [model.create_completion().id, model.create_completion(seed=2).id]
            step.output(answers)
        return answers

    result = run_agent()
    expected_summary = summarize_run()
    stop_server(model)
    with testing.replay("last"):
        assert run_agent() == result
    assert summarize_run() == expected_summary
