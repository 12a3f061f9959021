"""The demo agent. It runs in a separate process so that it can hang or be killed, and prints its run ID."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentwatch import Halted, ParseError, configure, guard, parse, watch_llm, watch_loop
from agentwatch._demo import scripts
from agentwatch._demo.tools import TOOLS

_MODEL = "demo-model"
_CHARACTERS_PER_TOKEN = 4
_TASK = "Fix the lint errors in cart.py"


class Agent:
    def __init__(self, scenario: str) -> None:
        self._responses = scripts.generate_responses(scenario)
        self._reports_usage = scenario == "overspend"
        self._history = ""

    @watch_llm(name="think", model=_MODEL)
    def call_model(self, news: str) -> dict[str, Any]:
        message = next(self._responses)
        if isinstance(message, Exception):
            raise message
        response: dict[str, Any] = {"choices": [{"message": message}]}
        self._history += news
        if self._reports_usage:
            response["usage"] = {
                "prompt_tokens": len(self._history) // _CHARACTERS_PER_TOKEN,
                "completion_tokens": len(json.dumps(message)) // _CHARACTERS_PER_TOKEN,
            }
        return response

    def run_task(self, task: str) -> Any:
        """Execute the model's tool calls for `task`, and return its final response parsed as JSON."""
        message_text = task
        while True:
            message = self.call_model(message_text)["choices"][0]["message"]
            if message["tool_calls"]:
                call = message["tool_calls"][0]["function"]
                message_text = TOOLS[call["name"]](**json.loads(call["arguments"]))
                continue
            try:
                return parse.json(message["content"])
            except ParseError as error:
                message_text = str(error)


def main(scenario: str, working_directory: str) -> None:
    configure(
        enforce=True,
        prices={_MODEL: {"input": 0.2, "output": 0.8}},
        stall_after=0.5 if scenario == "hang" else 120,
        log=None if os.environ.get("AGENTWATCH_LOG") else "off",  # the log would duplicate the timeline
    )
    os.chdir(working_directory)
    for name, text in scripts.FILES.items():
        Path(name).write_text(text)
    with (
        suppress(Halted, scripts.RateLimitError),
        watch_loop(f"demo-{scenario}", input=_TASK) as run,
        guard.budget(25, usd=0.03) if scenario == "overspend" else guard.budget(25),
        guard.failures(3),
        guard.retry(attempts=4, initial=0.02),
    ):
        print(run.id, flush=True)
        Agent(scenario).run_task(_TASK)


if __name__ == "__main__":
    main(*sys.argv[1:])
