import os
import subprocess
import sys
from pathlib import Path

from tests.support.model_server import Reply

EXAMPLE = Path(__file__).parents[2] / "examples" / "openai_agent.py"


def test_example_halts_after_five_model_calls(model, stored):
    model.script = lambda request: Reply(tool_calls=[("read_log", {"page": request.number})])
    output = subprocess.check_output([sys.executable, EXAMPLE], env=os.environ | model.env, text=True)
    assert (len(model.requests), model.rejected) == (5, [])
    assert "The budget of 5 cycles is used up" in output
    run = stored()
    assert (run.status, run.reason, run.cycles) == ("halted", "budget", 5)
    assert [step.start.kind for step in run.steps] == ["llm", "tool"] * 5
    assert run.usage.input_tokens == sum(request.reply.input_tokens for request in model.requests)
