"""Reads the flags of a type object."""

_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def is_heap_type(cls: type) -> bool:
    """Return whether `cls` was created at run time, as by a `class` statement."""
    return bool(cls.__flags__ & _HEAP_TYPE_FLAG)
