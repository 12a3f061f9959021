from types import SimpleNamespace

from agentwatch._util.cpython.type_flags import is_heap_type


def test_only_class_created_at_run_time_is_heap_type():
    assert is_heap_type(type("Custom", (OSError,), {}))
    assert not any(map(is_heap_type, [object, tuple, OSError, SimpleNamespace]))
