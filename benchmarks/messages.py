"""Measures the cost of recording a message, relative to a tool call, and the deadlock detection latency.

    python benchmarks/messages.py [ROUNDS]

The variants alternate, and each cost is a median of the calling thread's CPU time. Every payload is new, as
in a healthy run. A message is recorded twice, on send and on receive, and both costs are shown.
"""

import itertools
import os
import statistics
import sys
import tempfile
import threading
import time

from agentwatch import Deadlock, configure, team, watch_loop, watch_tool

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 30
BATCH_SIZE = 100
task_ids = itertools.count()


@watch_tool
def get_task_id(task):
    return task["id"]


def measure_calls(function, items):
    """Return the results of `function` for `items`, and the CPU time per call in microseconds."""
    start_time = time.thread_time()
    results = [function(item) for item in items]
    return results, (time.thread_time() - start_time) / len(items) * 1e6


def measure_round(text, mailbox):
    def build_tasks():
        return [{"id": next(task_ids), "text": text} for _ in range(BATCH_SIZE)]

    costs = {"watched tool call": measure_calls(lambda task: get_task_id(task), build_tasks())[1]}
    envelopes, costs["team.send"] = measure_calls(lambda task: team.send("coder", task), build_tasks())
    costs["team.receive"] = measure_calls(lambda envelope: team.receive(envelope), envelopes)[1]
    costs["Mailbox.put"] = measure_calls(lambda task: mailbox.put(task), build_tasks())[1]
    costs["Mailbox.get"] = measure_calls(lambda _: mailbox.get(), range(BATCH_SIZE))[1]
    return costs


def print_costs(label, text):
    with watch_loop("planner"):
        mailbox = team.Mailbox("coder", BATCH_SIZE)
        rounds = [measure_round(text, mailbox) for _ in range(ROUNDS)]
    print(label)
    for name in rounds[0]:
        cost = statistics.median(costs[name] for costs in rounds)
        ratio = statistics.median(costs[name] / costs["watched tool call"] for costs in rounds)
        print(f"  {name:20}{cost:6.1f} µs  {ratio:5.2f} of a tool call")


def measure_detection_latency(size):
    """Return the seconds from the wait that closes a cycle of `size` locks to the `Deadlock` exception."""
    locks = [team.Lock(f"lock{index}") for index in range(size)]
    barrier = threading.Barrier(size)
    request_times = []
    raise_times = []

    def run_agent(index):
        try:
            with watch_loop(f"agent{index}"), locks[index]:
                barrier.wait()
                request_times.append(time.monotonic())
                with locks[index - 1]:
                    pass
        except Deadlock:
            raise_times.append(time.monotonic())

    threads = [threading.Thread(target=run_agent, args=[index]) for index in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (raise_time,) = raise_times
    return raise_time - max(request_times)


with tempfile.TemporaryDirectory() as store_directory:
    os.environ["AGENTWATCH_DIR"] = store_directory
    print_costs("A small payload", "fix the lint errors")
    print_costs("A payload of 10 KB", "Some more words. " * 600)
    configure(log="off")
    for size in (2, 12, 200):
        latencies = [measure_detection_latency(size) * 1000 for _ in range(ROUNDS)]
        median = statistics.median(latencies)
        print(f"Deadlock of {size}: median {median:.0f} ms, at most {max(latencies):.0f} ms")
