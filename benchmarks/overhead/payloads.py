"""The timed calls. Each builder returns a tool, and a function that builds the arguments of its nth call."""

import random
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics

_MANUAL = "".join(topics.values())  # real prose and code, which every Python has; with curly quotes


def sample_text(size, seed=0, source=_MANUAL):
    start = random.Random(seed).randrange(len(source) - size)
    return source[start : start + size]


def build_messages(count, size):
    return [
        {"role": ("user", "assistant")[index % 2], "content": sample_text(size, index)}
        for index in range(count)
    ]


def build_short_case():
    def search(query, limit, exact):
        return {"ok": True, "count": limit}

    return search, lambda index: {"query": f"weather in city {index}", "limit": 10, "exact": False}


def build_chat_case(message_count, message_size):
    messages = build_messages(message_count, message_size)

    def summarize(messages):
        return {"ok": True, "count": len(messages)}

    return summarize, lambda index: {
        "messages": [*messages, {"role": "user", "content": f"Question {index}"}]
    }


def build_text_case(source=_MANUAL):
    """The tool takes 5 KB and returns 5 KB."""

    def rewrite(path, content):
        return content[2500:] + content[:2500]

    return rewrite, lambda index: {"path": f"notes/{index}.txt", "content": sample_text(5000, index, source)}


def _build_value_case(value):
    def store(value, number):
        return f"stored {number}"

    return store, lambda index: {"value": value, "number": index}


def build_pydantic_case():
    import pydantic

    class Line(pydantic.BaseModel):
        sku: str
        count: int
        price: float

    class Order(pydantic.BaseModel):
        customer: str
        lines: list[Line]

    lines = [Line(sku=f"s{index}", count=index, price=index / 3) for index in range(50)]
    return _build_value_case(Order(customer="c", lines=lines))


def build_dataclass_case():
    @dataclass
    class Hit:
        title: str
        score: float
        tags: list

    return _build_value_case([Hit(sample_text(60, index), index / 7, ["a", "b"]) for index in range(50)])


def build_array_case():
    import numpy

    return _build_value_case(numpy.random.default_rng(0).random((8, 1536), dtype=numpy.float32))


ALL = {
    "3 short arguments": build_short_case,
    "10 KB of messages": partial(build_chat_case, 20, 500),
    "400 KB of messages": partial(build_chat_case, 200, 2000),
    "5 KB in, 5 KB out": build_text_case,
    "the same in ASCII": lambda: build_text_case(_MANUAL.encode("ascii", "replace").decode()),
    "50 Pydantic models": build_pydantic_case,
    "50 dataclasses": build_dataclass_case,
    "50 KB array": build_array_case,
}
