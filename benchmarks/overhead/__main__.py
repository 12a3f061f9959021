"""Times a watched call beside the tracing peers, in interleaved rounds, all exporting to a loopback sink."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import contenders
import payloads

HERE = Path(__file__).parent
SHORT, CHAT, LONG_CHAT, TEXT, ASCII, *OBJECTS = payloads.ALL
# Few enough calls a round that no peer's queue overflows: dropped spans would make it look cheaper.
CASES = [
    (SHORT, "sync", 1000),
    (CHAT, "sync", 300),
    (LONG_CHAT, "sync", 20),
    (SHORT, "whole run", 300),
    (SHORT, "guarded run", 300),
    (TEXT, "sync", 300),
    (ASCII, "sync", 300),
    *((payload, "sync", 100) for payload in OBJECTS),
    *((SHORT, form, 500) for form in ("async", "generator", "with")),
    *((LONG_CHAT, form, 20) for form in ("async", "generator", "with")),
    (SHORT, "paced", 50),
]
FIRST_CALL = """
import sys, time
import contenders
before = time.perf_counter()
tracer = contenders.ALL[sys.argv[1]](None)
with tracer.run():
    tracer.tool(lambda query: query)("first")
    print((time.perf_counter() - before) * 1000)
"""


class Sink(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_request(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                self.rfile.read(size + 2)
            self.rfile.readline()
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests += 1
        body = b"" if self.path.endswith("/v1/traces") else b"{}"
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    do_GET = do_POST = do_PATCH = handle_request


def print_table(title, rows):
    names = list(next(iter(rows.values())))
    ours = [name for name in names if name in contenders.OURS]
    print(f"\n{title}\n{'':<34}" + "".join(f"{name:>13}" for name in names) + "   ours / fastest peer")
    for label, row in rows.items():
        best = min(value for name, value in row.items() if name in contenders.PEERS and value)
        cells = "".join(f"{value:>13,.0f}" if value else f"{'-':>13}" for value in row.values())
        print(f"{label:<34}{cells}   " + "  ".join(f"{row[name] / best:.2f}" for name in ours))


def time_calls(names, sink, url, round_count, cases):
    caller, all_threads = {}, {}
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = {
            name: stack.enter_context(
                subprocess.Popen([sys.executable, HERE / "worker.py", name, url], **pipes)
            )
            for name in names
        }
        for case in cases:
            samples = {name: [] for name in names}
            for _ in range(round_count + 1):
                for name, worker in workers.items():
                    before = sink.requests
                    print(json.dumps(case), file=worker.stdin, flush=True)
                    if sample := json.loads(worker.stdout.readline()):
                        assert sink.requests > before, f"{name} exported nothing"
                        samples[name].append(sample)
            for column, table in enumerate((caller, all_threads)):
                table[f"{case[0]}, {case[1]}"] = {  # the first round warms up
                    name: rounds and statistics.median(sample[column] for sample in rounds[1:])
                    for name, rounds in samples.items()
                }
    print_table("CPU µs a call on the caller's thread", caller)
    print_table("CPU µs a call on all threads, flush included", all_threads)


def time_start(names, rounds):
    samples = {name: [] for name in names if name == "agentwatch" or name not in contenders.OURS}
    for _ in range(rounds + 1):
        for name, times in samples.items():
            printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL, name], cwd=HERE, text=True)
            times.append(float(printed.split()[-1]))
    medians = {name: statistics.median(times[1:]) for name, times in samples.items()}
    print_table("Milliseconds from import to the end of the first call", {"no exporter": medians})


def main():
    parts = ["calls", "start", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", type=int, help="time only the first so many")
    parser.add_argument("--against", nargs="+", choices=list(contenders.ALL), default=list(contenders.ALL))
    options = parser.parse_args()
    names = list(dict.fromkeys(["agentwatch", *options.against]))
    for variable in list(os.environ):
        if variable.startswith(("OTEL_", "AGENTWATCH_", "LANGSMITH_", "LANGFUSE_", "LOGFIRE_", "TRACELOOP_")):
            del os.environ[variable]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as store, ThreadingHTTPServer(("127.0.0.1", 0), Sink) as sink:
        os.environ["AGENTWATCH_DIR"] = store
        sink.requests = 0
        url = f"http://127.0.0.1:{sink.server_port}"
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        if options.only in (None, "calls"):
            time_calls(names, sink, url, options.rounds, CASES[: options.cases])
        if options.only in (None, "start"):
            time_start(names, options.rounds)
        if options.only in (None, "scaling"):
            print(flush=True)
            subprocess.run([sys.executable, HERE / "scaling.py", url], check=True)


main()
