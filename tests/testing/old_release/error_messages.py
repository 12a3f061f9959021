"""An agent that passes the messages of agentwatch's exceptions to its model.

`error_messages.json` was written by running this file in its directory, with the source of commit 554dad5 on
the import path. It cannot be regenerated with later code.
"""

import tempfile
import time
from functools import partial

import agentwatch
from agentwatch import guard, history, parse, testing, watch_llm, watch_loop, watch_tool


@watch_llm(model="model")
def ask_model(prompt):
    return f"{len(prompt)} characters"


@watch_tool(timeout=0.05)
def block_thread():
    time.sleep(5)


@watch_tool
def search(query):
    if query == "invalid":
        raise ValueError(query)
    return f"no results for {query}"


@watch_tool
def get_costs():
    return history.cost()


@watch_loop
def exceed_budget():
    with guard.budget(1):
        search("first")
        search("second")


@watch_loop
def repeat_search():
    while True:
        search("same")


@watch_loop
def repeat_failure():
    with guard.failures(1):
        try:
            search("invalid")
        except ValueError:
            search("next")


@watch_loop
def run_agent():
    messages = []
    actions = [block_thread, exceed_budget, repeat_search, repeat_failure, partial(parse.json, '{"key": ')]
    with guard.failures(100):
        for action in actions:
            try:
                action()
            except (agentwatch.Halted, agentwatch.StepTimeout, agentwatch.ParseError) as error:
                # The `str` of a halt includes the run's ID, which differs in a replay.
                messages.append(error.message if isinstance(error, agentwatch.Halted) else str(error))
                ask_model(f"The action failed: {messages[-1]}")
    return messages, get_costs()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        agentwatch.configure(store=store, capture="full")
        run_agent()
        testing.save("last", "error_messages.json")
