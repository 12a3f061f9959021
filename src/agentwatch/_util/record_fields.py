"""Lists the fields of dataclasses, attrs classes and msgspec structs."""

import sys

from msgspec import Struct


def get_declared_fields(cls: type) -> dict[str, bool] | None:
    """Return the field names of `cls` in order, each mapped to whether `repr` shows the field.

    Return None unless `cls` is a dataclass, an attrs class or a msgspec struct.
    """
    for base in cls.__mro__:
        attributes = vars(base)
        if "__dataclass_fields__" in attributes:
            # A dataclass exists, so the module is loaded. An import here would slow `import agentwatch`.
            return {field.name: field.repr for field in sys.modules["dataclasses"].fields(base)}
        if "__attrs_attrs__" in attributes:
            return {field.name: bool(field.repr) for field in attributes["__attrs_attrs__"]}
    return dict.fromkeys(cls.__struct_fields__, True) if issubclass(cls, Struct) else None
