"""Measures the size and cost of full capture, and the speed of replay: python benchmarks/replay.py"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import openai

from agentwatch import configure, guard, testing, watch_loop, watch_tool

ROOT = Path(__file__).parent.parent
TURN_COUNT = 220
ROUND_COUNT = 3


def build_message(number):
    """Return about 900 bytes of words that are unique to the message `number`."""
    return " ".join(f"w{number * 1000 + index}" for index in range(120))


def measure_call(function):
    wall = time.perf_counter()
    cpu = time.process_time()
    result = function()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def run_chat(client, stream):
    messages = []
    with watch_loop("chat"):
        for turn in range(TURN_COUNT):
            messages.append({"role": "user", "content": build_message(500 + turn)})
            answer = client.chat.completions.create(model="gpt-4o", messages=messages, stream=stream)
            if stream:
                content = "".join(chunk.choices[0].delta.content or "" for chunk in answer if chunk.choices)
            else:
                content = answer.choices[0].message.content
            messages.append({"role": "assistant", "content": content})
    return messages


def record_and_replay(directory, stream):
    configure(store=directory / "recorded", capture="full")
    with start_server([build_message(number) for number in range(TURN_COUNT)]) as server:
        client = openai.OpenAI(base_url=server.stdout.readline().strip() + "/v1", api_key="unused")
        messages, *record_times = measure_call(lambda: run_chat(client, stream))
    store_size = sum(path.stat().st_size for path in (directory / "recorded").rglob("*") if path.is_file())
    file = testing.save("last", directory / "chat.json")
    configure(store=directory / "replayed", capture="full")  # as in the pytest fixture

    def replay_chat():
        with testing.replay(file):
            return run_chat(client, stream)

    replayed_messages, *replay_times = measure_call(replay_chat)
    assert replayed_messages == messages
    return len(json.dumps(messages)), store_size, file.stat().st_size, *record_times, *replay_times


def start_server(script):
    """Start a model server. `script` is too long for a command line, so it is passed on standard input."""
    bootstrap = "import runpy, sys; sys.argv[1:] = [input()]; runpy.run_module(%r, run_name='__main__')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(
        [sys.executable, "-c", bootstrap % "tests.support.model_server"], cwd=ROOT, text=True, **pipes
    )
    print(json.dumps(script), file=server.stdin, flush=True)
    return server


def measure_call_cost(directory, capture, message_count):
    """Return the CPU microseconds of a call with `message_count` known messages and one new message."""
    configure(store=directory / capture, capture=capture)
    history = [{"role": "user", "content": build_message(number)} for number in range(message_count)]
    tool = watch_tool(lambda messages: "ok", name="tool")
    with guard.loops(mode="off"), watch_loop("calls"):
        tool(history)
        calls = [[*history, {"role": "user", "content": f"Turn {turn}"}] for turn in range(200)]
        return measure_call(lambda: [tool(messages) for messages in calls])[2] / len(calls) * 1e6


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for stream in (False, True):
            rounds = [
                record_and_replay(directory / f"{stream}{number}", stream) for number in range(ROUND_COUNT)
            ]
            chat_size, store_size, file_size, wall, cpu, replay_wall, replay_cpu = map(
                median, zip(*rounds, strict=True)
            )
            mode = "streamed" if stream else "plain"
            print(f"{TURN_COUNT} turns, {mode}, ending at {chat_size / 1e3:,.0f} KB")
            print(f"  store {store_size / 1e6:.2f} MB, recording {file_size / 1e6:.2f} MB")
            print(f"  record {wall:.2f} s ({cpu:.2f} s CPU)")
            print(f"  load and replay {replay_wall:.2f} s ({replay_cpu:.2f} s CPU)")
        for count in (0, 10, 100, 1000):
            preview, full = (measure_call_cost(directory, capture, count) for capture in ("preview", "full"))
            print(f"A call with {count:,} earlier messages: preview {preview:,.0f} µs, full {full:,.0f} µs")


if __name__ == "__main__":
    main()
