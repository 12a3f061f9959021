"""The demo's initial files and scripted model responses."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

FILES = {
    "cart.py": (
        "def total(price, shipping, tax, discount):\n    return price + shipping + price * tax - discount\n"
    ),
    "build.log": "".join(f"[{n:04}] compiled module_{n}.py in {n % 90} ms\n" for n in range(4000)),
}
_ONE_LINE = "* tax"
_TWO_LINES = "\\\n* tax"

type Message = dict[str, Any]  # as in OpenAI's chat completions


class RateLimitError(Exception):
    status_code = 429


def _build_message(text: str, tool: str = "", **arguments: str) -> Message:
    call = {"type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": text, "tool_calls": [call] if tool else []}


def generate_responses(scenario: str) -> Iterator[Message | Exception]:
    yield _build_message("I will see what the linter reports.", "lint", path="cart.py")
    split = _build_message(
        "Splitting the line fixes it.", "edit", path="cart.py", old=_ONE_LINE, new=_TWO_LINES
    )
    join = _build_message(
        "Joining the lines fixes it.", "edit", path="cart.py", old=_TWO_LINES, new=_ONE_LINE
    )
    check = _build_message("Fixed. It will pass now.", "lint", path="cart.py")
    if scenario == "loop":
        yield from itertools.cycle([split, check, join, check])
    elif scenario == "rate-limit":
        yield split
        while True:
            yield RateLimitError("Rate limit reached on requests per minute (RPM): limit 2, used 2.")
    elif scenario == "overspend":
        yield _build_message("The build log may explain it.", "read", path="build.log")
        yield _build_message("Now the source.", "read", path="cart.py")
        yield from itertools.cycle([split, check, join, check])
    elif scenario == "unreadable":
        yield _build_message("Sure! In short, line 2 of cart.py is too long.")
        yield _build_message("My apologies. Here is the report you asked for: one error.")
        yield _build_message("file: cart.py, errors: 1")
    else:
        yield _build_message("That is only style. I will publish it.", "publish", path="cart.py")
    yield _build_message('{"done": true}')
