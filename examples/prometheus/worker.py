"""Serves a worker's metrics to Prometheus. Every third job exceeds its budget, which fires an alert.

pip install '.[prometheus]'
OTEL_METRICS_EXPORTER=prometheus python examples/prometheus/worker.py 100
prometheus --config.file=examples/prometheus/prometheus.yml
"""

import sys
import time

from agentwatch import Halted, guard, watch_llm, watch_loop, watch_tool


@watch_tool
def read_page(job, page):
    time.sleep(0.02)
    return f"Page {page} of report {job}"


@watch_loop
@guard.budget(4)
def summarize_report(job, page_count):
    for page in range(page_count):
        with watch_llm("take_notes", model="gpt-4o", input=read_page(job, page)) as step:
            time.sleep(0.05)
            step.usage(input_tokens=900, output_tokens=120, usd=0.0035)
            step.output(f"Notes on page {page}")


if __name__ == "__main__":
    for job in range(int(sys.argv[1]) if sys.argv[1:] else 3):
        try:
            summarize_report(job, page_count=10 if job % 3 == 1 else 2)
            print(f"Job {job} is done.")
        except Halted as halt:
            print(f"Job {job}: {halt}")
        time.sleep(0.5)
