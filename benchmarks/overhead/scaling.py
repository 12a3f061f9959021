"""Measures memory as a run gets longer, and the cost of a step as concurrent runs multiply."""

import asyncio
import itertools
import statistics
import sys
import time

import contenders
import psutil

tracer = contenders.create_agentwatch_tracer(sys.argv[1])
numbers = itertools.count()


@tracer.tool
async def search(query):
    return f"3 results for {query}"


async def measure_memory_mb(*step_counts):
    sizes = []
    with tracer.run():
        for done, total in itertools.pairwise((0, *step_counts)):
            for _ in range(total - done):
                await search(next(numbers))
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    tracer.flush(300)
    return sizes


async def measure_step_cost(runs, steps=20_000):
    cpu_seconds = 0.0

    async def run_agent():
        nonlocal cpu_seconds
        with tracer.run():
            for _ in range(steps // runs):
                await asyncio.sleep(0)
                before = time.thread_time()
                await search(next(numbers))
                cpu_seconds += time.thread_time() - before

    await asyncio.gather(*(run_agent() for _ in range(runs)))
    tracer.flush()
    return cpu_seconds / steps * 1e6


early, late = asyncio.run(measure_memory_mb(100_000, 1_000_000))
print(f"Memory after 100,000 steps {early:.1f} MB, after a million {late:.1f} MB: {late / early:.2f}x")
rounds = [(asyncio.run(measure_step_cost(1)), asyncio.run(measure_step_cost(1000))) for _ in range(5)]
one, many = map(statistics.median, zip(*rounds, strict=True))
print(f"A step in one run {one:.1f} µs, with 1,000 runs at once {many:.1f} µs: {many / one:.2f}x")
