"""Measures the time to write and use the report of a long run: python -m benchmarks.report [STEPS]"""

import os
import statistics
import sys
import tempfile
import time

from agentwatch import configure, flush, history, report, watch_llm, watch_loop, watch_tool
from tests.support.browser import MonitoredPage, launch_chromium

_MEASURE_SCRIPT = """() => {
    const measureEvent = (id, event) => {
        const start = performance.now();
        document.getElementById(id).dispatchEvent(event);
        document.body.offsetHeight;  // waits for the layout
        return performance.now() - start;
    };
    const measurePageDown = () => measureEvent("rows", new KeyboardEvent("keydown", {key: "PageDown"}));
    const pageDownTimes = Array.from({length: 21}, measurePageDown);
    document.getElementById("search").value = "module_42";
    return {
        "opening the page": performance.getEntriesByType("navigation")[0].domContentLoadedEventEnd,
        "the first search": measureEvent("search", new Event("input")),
        "Page Down": pageDownTimes.sort((a, b) => a - b)[10],
    };
}"""


def record_run(step_count):
    with watch_loop("long") as run:
        for index in range(step_count // 2):
            with watch_llm("think", model="any", input=f"turn {index}") as step:
                step.usage(input_tokens=1000, output_tokens=100, usd=0.01)
                step.output(f"Next I will open module_{index}.py.")
            with watch_tool("read", input={"path": f"module_{index}.py"}) as step:
                step.output(f"def function_{index}(): pass\n" * 20)
    flush()
    return run.id


def measure_cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def main(step_count):
    with tempfile.TemporaryDirectory() as directory, launch_chromium() as browser:
        configure(store=os.path.join(directory, "store"))
        run = record_run(step_count)
        path = report.write(run, directory)  # also indexes the store
        write_seconds = measure_cpu_seconds(lambda: report.write(run, directory))
        diagnosis_seconds = measure_cpu_seconds(lambda: history.why(run))
        print(f"{step_count:,} steps: {path.stat().st_size / 1e6:.1f} MB")
        ratio = write_seconds / diagnosis_seconds
        print(f"writing: {write_seconds:.2f} s of CPU, {ratio:.1f} times what why takes")
        samples = [MonitoredPage(browser, path.as_uri()).page.evaluate(_MEASURE_SCRIPT) for _ in range(3)]
        for name in samples[0]:
            print(f"{name}: {statistics.median(sample[name] for sample in samples):.0f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
