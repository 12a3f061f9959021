"""Resolves the class names in a recording among the loaded classes. A recording never causes an import."""

import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from types import ModuleType
from typing import Any, cast

_MAX_SEARCH_COUNT = 50  # a search visits every class of the process
_get_qualname = vars(type)["__qualname__"].__get__


class ClassResolver:
    def __init__(self, find_own_class: Callable[[str], type | None]) -> None:
        self._find_own_class = find_own_class
        self._by_qualname: dict[str, list[type]] = {}
        self._searched_names: set[str] = set()

    def find_class(self, name: str, is_allowed: Callable[[type], bool]) -> type | None:
        """Return the class for `name`, which is "module:qualified.name", or None.

        The class must satisfy `is_allowed` and must not define `__del__`, which would run on a deserialized
        instance.
        """

        def is_safe(cls: object) -> bool:
            is_class = issubclass(type(cls), type)
            return is_class and not any("__del__" in vars(base) for base in cls.__mro__) and is_allowed(cls)  # type: ignore[attr-defined, arg-type]

        module_name, _, qualname = name.partition(":")
        candidate: Any = _get_loaded_attribute(module_name, qualname)
        if not is_safe(candidate):
            candidate = self._find_own_class(name)  # an earlier release may have defined it elsewhere
        if is_safe(candidate):
            return cast(type, candidate)
        # The class is local to a function, or generic, or defined by a script that the test has imported.
        if qualname not in self._by_qualname and qualname not in self._searched_names:
            self._searched_names.add(qualname)
            if len(self._searched_names) <= _MAX_SEARCH_COUNT:
                self._by_qualname = _index_all_classes()
        module_basename = module_name.rpartition(".")[2]
        candidates = self._by_qualname.get(qualname, [])
        same_module_candidates = (
            cls for cls in reversed(candidates) if str(cls.__module__).rpartition(".")[2] == module_basename
        )
        for cls in filter(
            is_safe, chain(same_module_candidates, reversed(candidates) if module_name == "__main__" else ())
        ):
            return cls
        return self.find_class(name.partition("[")[0], is_allowed) if "[" in name else None


def find_sentinel(name: str) -> object | None:
    """Return the sentinel named "module:name", if that module is imported and holds it."""
    module_name, _, sentinel_name = name.partition(":")
    candidates = [_get_loaded_attribute(module_name, sentinel_name)]
    module = sys.modules.get(module_name)
    if issubclass(type(module), ModuleType):  # the variable may have another name than the sentinel
        candidates += object.__getattribute__(module, "__dict__").values()
    for candidate in candidates:
        if type(candidate) is sentinel and candidate.__name__ == sentinel_name:
            return candidate
    return None


def _get_loaded_attribute(module_name: str, qualname: str) -> object:
    """Return the object at `qualname` in the loaded module `module_name`, or None."""
    value: object = sys.modules.get(module_name)
    for part in qualname.split("."):
        if not issubclass(type(value), ModuleType | type):
            return None
        # `getattr` on a lazy module would trigger an import.
        get_attribute = type.__getattribute__ if issubclass(type(value), type) else object.__getattribute__
        value = get_attribute(value, "__dict__").get(part)
    return value


def _index_all_classes() -> dict[str, list[type]]:
    """Return all loaded classes by qualified name. Subclasses of one class are in definition order."""
    classes: list[type] = [object]
    visited_ids: set[int] = set()
    by_qualname: dict[str, list[type]] = defaultdict(list)
    for cls in classes:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in visited_ids:
                visited_ids.add(id(subclass))
                classes.append(subclass)
                by_qualname[_get_qualname(subclass)].append(subclass)
    return dict(by_qualname)
