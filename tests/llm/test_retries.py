import asyncio
import io

import anthropic
import openai
import pydantic
import pytest

from agentwatch import BudgetExceeded, ParseError, guard, watch_llm, watch_loop, watch_tool
from agentwatch._core.state import get_runtime
from tests.support.clients import HELLO
from tests.support.model_server import Reply

UNAVAILABLE = Reply(status=503)
QUOTA_EXCEEDED = Reply("You exceeded your current quota.", status=429, code="insufficient_quota")


def get_event_details(run, kind):
    return [event.details for event in run.events if event.kind == kind]


def call_in_with_step(model):
    with watch_llm("think"):
        model.create_completion()


def call_in_task(model):
    async def call_model():
        async with model.create_async_anthropic() as client:
            await client.messages.create(model="m", messages=HELLO, max_tokens=9)

    asyncio.run(watch_llm(call_model)())


def call_and_wrap_error(model):
    try:
        model.create_completion()
    except openai.APIError as error:
        raise RuntimeError("The model failed.") from error


NESTINGS = {
    "bare": lambda model: model.create_completion(),
    "watch_llm": lambda model: watch_llm(model.create_completion)(),
    "twice": lambda model: watch_llm(lambda: watch_llm(model.create_completion, retry=3)(), retry=3)(),
    "two guards": lambda model: guard.retry(3, 0)(watch_llm(model.create_completion))(),
    "in a tool": lambda model: watch_tool(lambda: watch_llm(model.create_completion)(), retry=3)(),
    "wrapped": lambda model: watch_llm(call_and_wrap_error)(model),
    "with": call_in_with_step,
    "async": call_in_task,
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_nested_retry_policies_do_not_multiply_attempts(model, nesting):
    get_runtime().backoff_scale = 0
    model.script = [UNAVAILABLE]
    with watch_loop("a"), guard.retry(3), pytest.raises((openai.APIError, anthropic.APIError, RuntimeError)):
        NESTINGS[nesting](model)
    assert len(model.requests) == 3


@pytest.mark.parametrize("nesting", NESTINGS)
def test_retried_call_counts_one_cycle_and_is_billed_once(model, nesting):
    get_runtime().backoff_scale = 0
    model.script = [UNAVAILABLE, UNAVAILABLE, "Hi"]
    with watch_loop("agent") as run, guard.budget(1, llm_calls=1, usd=1), guard.retry(3):
        NESTINGS[nesting](model)
    assert (run.usage.calls, run.usage.estimated_calls) == (1, 0)


def test_call_inside_except_block_is_classified_independently(model, stored):
    model.script = [UNAVAILABLE, UNAVAILABLE, UNAVAILABLE, "Hi"]
    invocations = []

    @watch_tool(retry=True)
    def save_file():
        invocations.append("once")
        raise ValueError("No such directory.")

    with watch_loop("agent"), guard.retry(2, 0):
        try:
            model.create_completion()
        except openai.APIError:
            assert model.create_completion().choices[0].message.content == "Hi"
            with pytest.raises(ValueError, match="directory"):
                save_file()
    assert (invocations, stored().steps[2].end.error.kind) == (["once"], "tool_error")


def test_tool_retries_do_not_multiply_client_retries(model):
    model.script = [UNAVAILABLE]
    with watch_loop("agent"), pytest.raises(openai.APIError):
        watch_tool(model.create_completion, retry=guard.retry(3, 0))()
    assert len(model.requests) == 3


@pytest.mark.parametrize("is_async", [False, True])
def test_retry_resends_iterators_and_files(model, is_async):
    model.script = [UNAVAILABLE, "Hi"]
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": io.BytesIO(b"abc")},
    }
    arguments = {"model": "m", "max_tokens": 9, "messages": iter([{"role": "user", "content": [image]}])}

    async def call_model():
        async with model.create_async_anthropic() as client:
            await client.messages.create(**arguments)

    with watch_loop("agent"), guard.retry(2, 0):
        asyncio.run(call_model()) if is_async else model.anthropic.messages.create(**arguments)
    assert [request.messages[0]["content"][0]["source"]["data"] for request in model.requests] == ["YWJj"] * 2


def test_status_retried_by_client_is_still_retried(model):
    model.script = [Reply(status=409)]
    with watch_loop("agent"), guard.retry(5, 0), pytest.raises(openai.ConflictError):
        model.create_completion()
    assert len(model.requests) == 1 + model.openai.max_retries


def test_renewable_token_is_retried(model):
    model.script = [Reply(status=401), "Hi"]
    tokens = iter(["old", "new"])

    def get_credentials(**_):
        return anthropic.AccessToken(token=next(tokens), expires_at=2**33)

    with anthropic.Anthropic(base_url=model.url, credentials=get_credentials) as client, guard.retry(3, 0):
        client.messages.create(model="m", messages=HELLO, max_tokens=9)
    assert [request.headers["authorization"] for request in model.requests] == ["Bearer old", "Bearer new"]


def test_timeouts_and_errors_share_attempt_count(model):
    model.script = [UNAVAILABLE, Reply(silent_after=0), UNAVAILABLE, UNAVAILABLE, "Too late"]
    with watch_loop("agent"), guard.retry(4, 0), guard.timeout(0.5), pytest.raises(openai.APIError):
        watch_llm(model.create_completion)()
    assert len(model.requests) == 4


def test_retry_after_is_honoured_and_excluded_from_timeout(model, stored):
    get_runtime().backoff_scale = 0.04
    model.script = [Reply(status=429, headers={"Retry-After": 30}), "Hi"]
    with watch_loop("agent"), guard.retry(), guard.timeout(1):
        watch_llm(model.create_completion)()
    (retry,) = get_event_details(stored(), "retry")
    assert 30 <= retry["wait"] <= 30.5
    assert stored().steps[0].seconds >= 30 * 0.04


@pytest.mark.parametrize(("seconds", "retry_after"), [(10, 30), (10**6, 86_400)])
def test_excessive_retry_after_fails_immediately(model, seconds, retry_after):
    model.script = [Reply(status=429, headers={"Retry-After": retry_after})]
    with (
        watch_loop("a"),
        guard.budget(seconds=seconds),
        guard.retry(),
        pytest.raises(anthropic.RateLimitError),
    ):
        model.anthropic.messages.create(model="m", messages=HELLO, max_tokens=9)
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    "reply", [QUOTA_EXCEEDED, Reply(status=401), Reply(status=400, code="context_length_exceeded")]
)
def test_permanent_error_is_not_retried(model, reply):
    model.script = [reply]
    with watch_loop("agent"), guard.retry(), pytest.raises(openai.APIStatusError):
        model.create_completion()
    assert len(model.requests) == 1


def test_tool_without_retry_option_runs_once():
    sent = []

    @watch_tool
    def send_mail():
        sent.append("mail")
        raise TimeoutError

    with watch_loop("agent"), guard.retry(), pytest.raises(TimeoutError):
        send_mail()
    assert sent == ["mail"]


def test_retry_on_parse_error_bills_all_attempts_and_keeps_client_retries(model):
    model.script = [UNAVAILABLE, Reply("?", input_tokens=50, output_tokens=10)]

    @watch_llm
    def query_model():
        model.create_completion()
        raise ParseError("No JSON.")

    with (
        pytest.raises(BudgetExceeded),
        watch_loop("a") as run,
        guard.budget(tokens=130),
        guard.retry(9, 0, on=ParseError),
    ):
        query_model()
    assert (len(model.requests), run.usage.tokens) == (3, 120)


def test_fallbacks_run_in_order_with_original_arguments(model, stored):
    model.script = lambda request: {"a": UNAVAILABLE, "b": QUOTA_EXCEEDED}.get(request.model, request.text)

    def create_caller(name):
        return lambda prompt: model.create_completion(
            model=name, messages=[{"role": "user", "content": prompt}]
        )

    class Agent:
        @watch_llm
        def query_model(self, prompt):
            return create_caller("a")(prompt)

    with (
        watch_loop("agent") as run,
        guard.budget(1, usd=1),
        guard.retry(2, 0, fallbacks=[create_caller("b"), create_caller("m"), create_caller("z")]),
    ):
        assert Agent().query_model("Echo").choices[0].message.content == "Echo"
    assert [request.model for request in model.requests] == ["a", "a", "b", "m"]
    assert [(event["number"], event["kind"]) for event in get_event_details(stored(), "fallback")] == [
        (1, "outage"),
        (2, "quota"),
    ]
    assert (stored().steps[0].end.llm.model, run.usage.calls) == ("m", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_client_call_fallback_receives_request_fields(model, stored, stream):
    model.script = lambda request: UNAVAILABLE if request.model == "a" else "Hi"
    with (
        watch_loop("a") as run,
        guard.retry(1, fallbacks=[lambda **request: model.create_completion(**request | {"model": "m"})]),
    ):
        assert list(model.create_completion(model="a", stream=stream))
    (step,) = stored().steps
    assert (step.end.llm.model, step.end.output, run.usage.calls) == ("m", "Hi", 1)


class Location(pydantic.BaseModel):
    city: str


def test_fallback_receives_extra_body_and_result_is_parsed(model):
    model.script = lambda request: UNAVAILABLE if request.model == "a" else '{"city": "Oslo"}'
    arguments = {"model": "a", "messages": HELLO, "extra_body": {"min_p": 0.1}}

    def create_retry_guard(create):
        return guard.retry(1, fallbacks=[lambda **request: create(**request | {"model": "m"})])

    with watch_loop("agent"):
        with create_retry_guard(model.create_completion):
            completion = model.openai.chat.completions.parse(**arguments, response_format=Location)
        with create_retry_guard(model.anthropic.messages.create):
            message = model.anthropic.messages.parse(**arguments, max_tokens=9, output_format=Location)
    assert completion.choices[0].message.parsed == message.parsed_output == Location(city="Oslo")
    assert [request.body["min_p"] for request in model.requests] == [0.1] * 4


def test_last_fallback_error_propagates_and_programming_error_skips_fallbacks(model):
    model.script = [UNAVAILABLE, QUOTA_EXCEEDED]
    with watch_loop("agent"), guard.retry(1, fallbacks=[model.create_completion]):
        with pytest.raises(openai.RateLimitError):
            watch_llm(model.create_completion)()
        with pytest.raises(ZeroDivisionError):
            watch_llm(lambda: 1 / 0)()
    assert len(model.requests) == 2


def test_async_timeout_falls_back_to_sync_function():
    @watch_llm(timeout=0.05, retry=guard.retry(1, fallbacks=[lambda prompt: f"No {prompt} today."]))
    async def query_model(prompt):
        await asyncio.sleep(60)

    assert asyncio.run(query_model("plan")) == "No plan today."


def test_non_callable_fallback_raises_type_error():
    with pytest.raises(TypeError, match="fallbacks"):
        guard.retry(fallbacks=["gpt-4o-mini"])


def test_async_function_behind_sync_wrapper_falls_back(model):
    model.script = [UNAVAILABLE]

    async def run_agent():
        async with model.create_async_openai() as client, watch_loop("agent"):
            query_model = watch_llm(
                client.chat.completions.create, retry=guard.retry(1, fallbacks=[lambda **_: "No."])
            )
            return await query_model(model="m", messages=HELLO)

    assert (asyncio.run(run_agent()), len(model.requests)) == ("No.", 1)
