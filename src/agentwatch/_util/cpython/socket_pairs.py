"""Recognizes the loopback connection that `socket.socketpair` makes on Windows."""

import socket
from types import FrameType

_FALLBACK_CODE = socket._fallback_socketpair.__code__  # type: ignore[attr-defined]


def is_socket_pair_frame(frame: FrameType) -> bool:
    """Return whether `frame` executes the emulation of `socket.socketpair`."""
    current_code = getattr(socket.socketpair, "__code__", None)  # gevent replaces the function
    return frame.f_code is _FALLBACK_CODE or frame.f_code is current_code
