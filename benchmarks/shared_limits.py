"""Measures the overhead of a named budget on a tool call, and its throughput with eight processes.

    python benchmarks/shared_limits.py [CALLS]

It measures the store, and Redis too if `redis-server` is on PATH, which it starts on a Unix socket.
"""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agentwatch import configure, guard, watch_loop, watch_tool

CALL_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
WORKER_COUNT = 8


@watch_tool
def echo_number(number):
    return number


def time_calls(calls, name):
    with watch_loop("worker"), guard.budget(tool_calls=10**9, name=name):
        echo_number(-1)
        start_time = time.perf_counter()
        for number in range(calls):
            echo_number(number)
        return time.perf_counter() - start_time


def measure_backend(label):
    local_seconds, shared_seconds = (
        min(time_calls(CALL_COUNT // 5, name) for _ in range(5)) for name in (None, "bench")
    )
    with multiprocessing.get_context("fork").Pool(WORKER_COUNT) as pool:
        start_time = time.perf_counter()
        pool.starmap(time_calls, [(CALL_COUNT // 2, "bench")] * WORKER_COUNT, chunksize=1)
        rate = CALL_COUNT // 2 * WORKER_COUNT / (time.perf_counter() - start_time)
    print(
        f"{label:6}{shared_seconds / (CALL_COUNT // 5) * 1e6:6.0f} µs per call, "
        f"{shared_seconds / local_seconds:4.1f} times the unnamed; "
        f"{WORKER_COUNT} processes: {rate:,.0f} calls per second"
    )


@contextlib.contextmanager
def run_redis_server(socket):
    command = ["redis-server", "--port", "0", "--unixsocket", str(socket), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while not socket.exists() and server.poll() is None:
                time.sleep(0.02)
            yield f"unix://{socket}"
        finally:
            server.kill()


with tempfile.TemporaryDirectory() as directory:
    os.environ.pop("AGENTWATCH_REDIS_URL", None)
    configure(store=directory)
    measure_backend("Store")
    if shutil.which("redis-server"):
        with run_redis_server(Path(directory, "redis.sock")) as url:
            configure(redis_url=url)
            measure_backend("Redis")
