"""Delivers stop and nudge messages to a run in another process, through files."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from agentwatch._journal import layout

type MessageKind = Literal["stop", "nudge"]

MAX_TEXT_LENGTH = 10_000

_FILE_NAME_PATTERN = re.compile(r"([0-9a-f]{24})-(\w+)\.(stop|nudge)")
_STALE_SECONDS = 24 * 3600


def send_message(store: Path, run_id: str, kind: MessageKind, text: str = "") -> Path:
    """Write a message for `run_id` and return its path. The recipient deletes the file on receipt."""
    name = f"{layout.CONTROL}/{layout.generate_writer_id()}-{run_id}.{kind}"
    layout.replace_private_file(store, name, text.encode(errors="backslashreplace"))
    return store / name


def collect_messages(store: Path, is_local_run: Callable[[str], bool]) -> list[tuple[str, str, str]]:
    """Consume and return the (run ID, kind, text) messages that `is_local_run` accepts, oldest first.

    Stale messages for other runs are deleted, so that the text for a dead run does not stay on disk.
    OSError is suppressed.
    """
    messages = []
    with suppress(OSError):
        for name in sorted(layout.list_names(store / layout.CONTROL)):
            if (match := _FILE_NAME_PATTERN.fullmatch(name)) is None:
                continue
            path = store / layout.CONTROL / name
            with suppress(OSError):
                if is_local_run(match[2]):
                    text = path.read_bytes().decode(errors="replace")
                    path.unlink()
                    messages.append((match[2], match[3], text))
                elif time.time() - path.stat().st_mtime > _STALE_SECONDS:
                    path.unlink()
    return messages
