from pathlib import Path
from typing import Annotated

import typer

from agentwatch._cli.shared import CommandError, JsonOption, RunArgument, open_store, print_json
from agentwatch._formatting import format_count, shorten_run_id
from agentwatch._util.terminal_escaping import escape_terminal_text
lazy from agentwatch._replay import recording, recording_builder
lazy from agentwatch.testing import RecordingError


def save(
    run: RunArgument,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Where to write it, such as tests/stuck.json.")
    ],
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not a recording.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a run as a masked recording, for testing.replay()."""

    try:
        if file.is_file() and file.stat().st_size and not force and not recording.is_recording(file):
            raise CommandError(f"{file} exists and is not a recording. Choose another name, or add --force.")
        with open_store() as store:
            stored_run = recording_builder.load_run(store, run)
        recording.write_recording(recording_builder.build_recording([stored_run]), file)
    except RecordingError as error:
        raise CommandError(str(error)) from None
    size = file.stat().st_size
    if as_json:
        print_json({"id": stored_run.id, "file": str(file), "steps": len(stored_run.steps), "bytes": size})
        return
    summary = f"{format_count(len(stored_run.steps), 'step')}, {max(size / 1000, 1):,.0f} KB"
    lines = (
        f"Saved run {shorten_run_id(stored_run.id)} ({summary}) as {file}.",
        "Secrets are masked, but personal data is not: read it before you commit it.",
        f"To replay it: with agentwatch.testing.replay({file.as_posix()!r}): ...",
    )
    print("\n".join(map(escape_terminal_text, lines)))
