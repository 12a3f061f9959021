import inspect
import re
import time
from dataclasses import replace

import openai
import pytest

import agentwatch
from agentwatch import _settings, history
from agentwatch._diagnosis import diagnose_run
from agentwatch._diagnosis.rendering import render_text
from tests.support.model_server import ModelServer


def assert_fix_names_exist(fix):
    """Assert that every function, option and environment variable that `fix` mentions exists."""
    for code in re.findall("`([^`]+)`", fix):
        for owner, name, arguments in re.findall(r"(guard\.|parse\.|run\.|@|^)(\w+)\(([^()]*)", code):
            namespaces = {"guard.": agentwatch.guard, "parse.": agentwatch.parse, "run.": agentwatch.Run}
            function = getattr(namespaces.get(owner, agentwatch), name)
            parameter_names = set(inspect.signature(function).parameters)
            if "options" in parameter_names:
                parameter_names = {
                    *agentwatch._watch.ToolOptions.__annotations__,
                    *agentwatch._application.Options.__annotations__,
                }
            assert set(re.findall(r"(\w+)=", arguments)) <= parameter_names, fix
        assert set(re.findall(r"AGENTWATCH_\w+", code)) <= set(_settings.VARIABLES), fix


def assert_diagnosed_without_early_steps(run):
    """Assert that an unsuccessful `run` has a finding even if half or all of its steps are dropped."""
    for dropped in {len(run.steps) // 2, len(run.steps)}:
        findings = diagnose_run(replace(run, steps=run.steps[dropped:], dropped_steps=dropped))
        assert findings or run.status in ("finished", "running")


@pytest.fixture
def get_findings():
    """Return a function that diagnoses a run, validates its findings and returns them."""

    def load_findings(run="last"):
        findings = history.why(run)
        for finding in findings:
            assert finding.summary.endswith(".") and finding.fixes
            for fix in finding.fixes:
                assert_fix_names_exist(fix)
        assert_diagnosed_without_early_steps(history.load(run))
        print(render_text(findings, 110))
        return findings

    return load_findings


@pytest.fixture
def get_finding_kinds(get_findings):
    return lambda run="last": [finding.kind for finding in get_findings(run)]


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def send_chat(server):
    """Yield a function that sends one message through the real OpenAI client."""
    with openai.OpenAI(base_url=server.openai_url, api_key="test", max_retries=0) as client:

        def send_message(text="Hello", model="gpt-4o", **options):
            messages = [{"role": "user", "content": text}]
            response = client.with_options(**options).chat.completions.create(model=model, messages=messages)
            return response.choices[0].message.content

        yield send_message


@pytest.fixture
def advance_clock(monkeypatch):
    """Return a function that advances the clock used for record timestamps."""
    real_time_ns = time.time_ns
    offset_ns = [0]
    monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() + offset_ns[0])

    def advance_time(seconds):
        offset_ns[0] += int(seconds * 1e9)

    return advance_time
