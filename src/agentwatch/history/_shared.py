"""Opens the store and validates the arguments that the `history` functions share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentwatch._journal.control import MAX_TEXT_LENGTH
from agentwatch._journal.store import Store
from agentwatch._runtime.registry import registry
from agentwatch._util import validation

type StoreArgument = str | os.PathLike[str] | Store | None


@contextmanager
def open_store(store: StoreArgument) -> Iterator[Store]:
    """Yield a reader for `store`, and close it afterwards unless `store` is already a reader."""
    if isinstance(store, Store):
        yield store
    else:
        directory = registry.get_settings().store if store is None else Path(store).expanduser()
        with Store(directory, frozen=True) as reader:
            yield reader


def validate_limit(limit: int | None) -> int | None:
    return None if limit is None else validation.validate_int("limit", limit)


def validate_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {text!r}")
    if not text.strip():
        raise ValueError("The text is empty")
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError(f"The text has {len(text):,} characters, and the maximum is {MAX_TEXT_LENGTH:,}")
    return text.strip()
