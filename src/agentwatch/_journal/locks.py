"""Detects whether a writer is alive, with a file lock that the OS releases when the process exits.

The filelock package is not used, because it would increase the import time by a third, and a liveness probe
needs a shared lock.
"""

import os
import re
import sys
from pathlib import Path

from agentwatch._journal import layout

_LOCK_NAME_PATTERN = re.compile(r"[0-9a-f]{24}\.lock")

if sys.platform == "win32":
    import msvcrt

    def acquire_file_lock(fd: int, *, wait: bool) -> None:
        msvcrt.locking(fd, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)

    def _probe_lock(fd: int) -> None:
        os.read(fd, 1)  # a locked byte cannot be read

else:
    import fcntl

    def acquire_file_lock(fd: int, *, wait: bool) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def _probe_lock(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)


def build_lock_name(writer: str) -> str:
    return f"{layout.WRITERS}/{writer}.lock"


def acquire_liveness_lock(store: Path, writer: str) -> int:
    """Acquire the liveness lock of `writer` and return its descriptor, which forked children inherit."""
    fd = layout.open_private_file(store, build_lock_name(writer), os.O_RDWR)
    try:
        acquire_file_lock(fd, wait=True)  # only a probe can hold the lock, and only briefly
    except BaseException:
        os.close(fd)
        raise
    return fd


def is_alive(store: Path, writer: str) -> bool:
    try:
        fd = os.open(store / build_lock_name(writer), os.O_RDONLY)
    except FileNotFoundError:
        return False
    except PermissionError:
        return True  # another user's lock cannot be probed
    try:
        _probe_lock(fd)
    except BlockingIOError, PermissionError:
        return True
    finally:
        os.close(fd)
    return False


def list_writers(store: Path) -> set[str]:
    """Return the IDs of the writers that have a lock file: those that are alive or were killed."""
    names = layout.list_names(store / layout.WRITERS)
    return {name.removesuffix(".lock") for name in names if _LOCK_NAME_PATTERN.fullmatch(name)}
