"""Measures how many values of real agent runs are masked, and the CPU time of a preview.

python benchmarks/masking.py DIRECTORY [--list]

DIRECTORY contains *.jsonl.gz files with one run per line. A run has `steps`, each with `args` and `result`.
`--list` prints each distinct masked span in its context, so that two versions can be compared with `diff`.
"""

import argparse
import gzip
import itertools
import json
import re
import time
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from agentwatch._payloads import MASK, build_excerpt, build_payload
from agentwatch._serialization.redaction import Masker
from agentwatch._serialization.serializer import serialize_value

PROSE = "The quick brown fox jumps over the lazy dog. "
PROSE_WITH_HINTS = "The author lost the key, so the passenger waits. "


def build_messages(sentence: str) -> dict[str, list[dict[str, str]]]:
    return {"messages": [{"role": "user", "content": sentence * (500 // len(sentence))} for _ in range(20)]}


CONVERSATION = build_messages(PROSE)
TURN_NUMBERS = itertools.count()


def build_new_conversation_payload() -> None:
    """Build the payload of a conversation whose last message is not in the preview cache."""
    CONVERSATION["messages"][-1]["content"] = f"{next(TURN_NUMBERS)} {PROSE * 11}"
    build_payload(CONVERSATION)


TIMED_CALLS = {
    "short arguments": partial(build_payload, {"query": "weather in Oslo", "limit": 5}),
    "short arguments with 'key'": partial(build_payload, {"key": "weather in Oslo", "limit": 5}),
    "short command": partial(build_payload, {"command": "grep -rn timeout src --include=*.py"}),
    "10 KB of unchanged messages": partial(build_payload, build_messages(PROSE)),
    "10 KB of unchanged messages with 'key', 'pass'": partial(
        build_payload, build_messages(PROSE_WITH_HINTS)
    ),
    "10 KB of messages, the last one new": build_new_conversation_payload,
    "excerpt of 10 KB with 'key', 'pass'": partial(build_excerpt, PROSE_WITH_HINTS * 200),
}


def load_distinct_values(directory: Path) -> Iterator[object]:
    seen = set()
    for path in sorted(directory.glob("*.jsonl.gz")):
        with gzip.open(path, "rt") as lines:
            for line in lines:
                for step in json.loads(line)["steps"]:
                    for value in (step["args"], step["result"]):
                        serialized = json.dumps(value)
                        if serialized not in seen:
                            seen.add(serialized)
                            yield value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--list", action="store_true")
    options = parser.parse_args()
    values = list(load_distinct_values(options.directory))
    started = time.process_time()
    texts = [json.dumps(Masker().mask_value(serialize_value(value))) for value in values]
    masking_seconds = time.process_time() - started
    masked_texts = [text for text in texts if MASK in text]
    if options.list:
        contexts = {
            text[max(0, match.start() - 70) : match.end() + 20]
            for text in masked_texts
            for match in re.finditer(re.escape(MASK), text)
        }
        print(*sorted(contexts), sep="\n")
    span_count = sum(text.count(MASK) for text in masked_texts)
    print(f"{len(values):,} distinct values, {sum(map(len, texts)) / 1e6:.1f} MB")
    print(f"masked: {len(masked_texts):,} values, {span_count:,} spans, in {masking_seconds:.1f} s")
    started = time.process_time()
    for value in values:
        build_payload(value)
    print(f"mean of these values: {(time.process_time() - started) / len(values) * 1e6:.1f} µs")
    for name, call in TIMED_CALLS.items():
        seconds = min(timeit.repeat(call, number=200, repeat=30, timer=time.process_time)) / 200
        print(f"{name}: {seconds * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
