"""Holds one tracer in a process of its own, and times the rounds that it reads from standard input."""

import asyncio
import functools
import itertools
import json
import sys
import time
import warnings
from contextlib import nullcontext

import contenders
import payloads

RUN_FORMS = ("whole run", "guarded run")
call_indices = itertools.count()


@functools.cache
def prepare_case(tracer, payload, form):
    """Return a function that makes a list of calls in `form`, and the builder of their arguments."""
    tool, build_arguments = payloads.ALL[payload]()

    @functools.wraps(tool)
    async def async_tool(**arguments):
        return tool(**arguments)

    @functools.wraps(tool)
    def generator_tool(**arguments):
        yield from ("one", "two", tool(**arguments))

    watched = tracer.tool({"async": async_tool, "generator": generator_tool}.get(form, tool))

    async def await_all(calls):
        for arguments in calls:
            await watched(**arguments)

    def call_in_separate_runs(create_run, calls):
        for arguments in calls:
            with create_run():
                watched(**arguments)

    runners = {
        "sync": lambda calls: [watched(**arguments) for arguments in calls],
        "async": lambda calls: asyncio.run(await_all(calls)),
        "generator": lambda calls: [list(watched(**arguments)) for arguments in calls],
        "with": tracer.block and (lambda calls: [tracer.block(arguments, tool) for arguments in calls]),
        "paced": lambda calls: [(watched(**arguments), time.sleep(0.01)) for arguments in calls],
        "whole run": functools.partial(call_in_separate_runs, tracer.plain_run or tracer.run),
        "guarded run": functools.partial(call_in_separate_runs, tracer.run),
    }
    return runners[form], build_arguments


def time_round(tracer, payload, form, call_count):
    """Return the CPU µs per call on the caller's thread, and on all threads up to the end of a flush."""
    call_all, build_arguments = prepare_case(tracer, payload, form)
    if call_all is None:
        return None
    calls = [build_arguments(next(call_indices)) for _ in range(call_count)]
    process_start = time.process_time()
    with nullcontext() if form in RUN_FORMS else tracer.run():
        thread_start = time.thread_time()
        call_all(calls)
        caller_seconds = time.thread_time() - thread_start
    tracer.flush()
    return caller_seconds / call_count * 1e6, (time.process_time() - process_start) / call_count * 1e6


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    output = sys.stdout
    sys.stdout = sys.stderr  # some peers print a banner
    worker_tracer = contenders.ALL[sys.argv[1]](sys.argv[2])
    for line in sys.stdin:
        print(json.dumps(time_round(worker_tracer, *json.loads(line))), file=output, flush=True)
