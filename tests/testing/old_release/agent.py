"""An agent whose tools return and raise classes of agentwatch.

`store/` and `recording.json` were written by running this file in its directory, with the source of commit
554dad5 on the import path. They cannot be regenerated with later code.
"""

import agentwatch
from agentwatch import guard, history, team, testing, watch_llm, watch_loop, watch_tool

ERROR_CLASSES = [
    testing.InjectedError,
    testing.RecordingError,
    testing.ReplayMismatch,
    team.EnvelopeError,
    history.RunNotFound,
    history.StoreError,
    agentwatch.StepTimeout,
]
executed_tools = []


@watch_tool
def raise_error(index):
    executed_tools.append("raise_error")
    raise ERROR_CLASSES[index](f"error {index}")


@watch_tool
def get_values():
    executed_tools.append("get_values")
    with watch_llm("ask", input="question") as step:
        step.usage(input_tokens=10, usd=0.25)
        step.output("answer")
    run = history.load(agentwatch.current_run().id)
    receipt = team.receive(team.send("reader", "hello"))
    return [testing.Fault("errors", 1, "search"), run.usage, run.steps[0], receipt]


@watch_loop
def run_agent():
    errors = []
    with guard.loops(mode="off"), guard.failures(100):
        for index, error_class in enumerate(ERROR_CLASSES):
            try:
                raise_error(index)
            except error_class as error:
                errors.append(error)
        return errors, get_values()


if __name__ == "__main__":
    agentwatch.configure(store="store", capture="full")
    run_agent()
    testing.save("last", "recording.json")
