"""Validates the output path of a report, so that no unrelated file is overwritten."""

import os
from pathlib import Path

# Every report starts with this text, which marks the file as safe to replace.
REPORT_HEADER = "<!doctype html>\n<!-- agentwatch report -->"


class NotAReportError(FileExistsError):
    """The output file exists and is not a report. `force` would replace it."""


def resolve_output_path(path: str | os.PathLike[str], default_name: str, force: bool) -> Path:
    """Return the absolute output path for `path`, appending `default_name` if it is a directory."""
    target = Path(os.path.expanduser(path)).absolute()
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        target /= default_name
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {target.parent}. Create it, or name another.")
    if target.is_symlink() or (target.exists() and not target.is_file()):
        raise FileExistsError(f"{target} is a link, a directory or a device. Specify a regular file.")
    if target.exists() and not force:
        with target.open(encoding="utf-8-sig", errors="replace") as file:
            if file.read(len(REPORT_HEADER)) not in ("", REPORT_HEADER):
                raise NotAReportError(f"{target} exists and is not a report, so it was left as it is.")
    return target
