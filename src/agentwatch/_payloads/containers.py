"""Finds the entries of a dict and the items of a list that their keys or siblings mark as secrets."""

from collections.abc import Sequence
from typing import Any

from agentwatch._payloads.formats.commands import find_secret_arguments
from agentwatch._payloads.names import (
    CODE_DIGITS,
    KeyRole,
    classify_key,
    compile_pattern,
    has_secret_label,
    is_secret_label,
    is_secret_name,
)

_COMMAND_KEYS = ("command", "cmd", "program", "executable")
_MAX_ARGUMENT_COUNT = 100


def get_key_role(key: Any) -> KeyRole:
    name = _get_text(key)
    return None if name is None else classify_key(name[-64:])


def is_secret_entry(role: KeyRole, value: Any, record: dict[Any, Any]) -> bool:
    """Return whether `value`, which `record` holds under a key with `role`, is a secret."""
    match role:
        case "secret":
            return True
        case "pass":  # otherwise a count or a result, as in {"pass": 12, "fail": 0}
            return type(value) is str
        case "pin":
            if type(value) is int:
                return value >= 100
            return compile_pattern(CODE_DIGITS).fullmatch(_get_text(value) or "") is not None
        case "arguments":
            command = [word for key in _COMMAND_KEYS for word in _list_words(record.get(key))]
            indexes = find_secret_arguments(command + _list_words(value)) if command else ()
            return any(index >= len(command) for index in indexes)
        case "value":
            return has_secret_label(record.items())
        case "data":  # of a Kubernetes Secret
            return _get_text(record.get("kind")) == "Secret"
    return False


def find_secret_indexes(items: Sequence[Any]) -> set[int]:
    """Return the indexes of the secrets in a pair such as a header, in a form fill or in a command line."""
    indexes: set[int] = set()
    has_option = False
    for index, name in enumerate(map(_get_text, items)):
        if not name:
            continue
        if name[0] == "-":
            has_option = True
            is_label = "=" not in name and is_secret_name(name)
        elif name[0] == "#" or name[-1] == "]":  # a selector
            is_label = index == len(items) - 2 and " " not in name and is_secret_label(name)
        else:
            is_label = len(items) == 2 and is_secret_name(name)
        if is_label and index + 1 < len(items):
            indexes.add(index + 1)
    if has_option:
        indexes.update(find_secret_arguments([_get_text(item) or "_" for item in items]))
    return indexes


def _list_words(value: Any) -> list[str]:
    """Return the words of a command or of its arguments, from a string or a sequence."""
    if type(value) is dict:  # a tuple as capture="full" stores it
        value = value.get("items")
    if type(value) is list or type(value) is tuple:
        return [_get_text(item) or "_" for item in value[:_MAX_ARGUMENT_COUNT]]
    return (_get_text(value) or "")[:4096].split()


def _get_text(value: Any) -> str | None:
    value_type = type(value)
    if value_type is str:
        return value  # type: ignore[no-any-return]
    if value_type is bytes:
        return bytes.decode(value[-256:], "latin-1")
    return str.__str__(value) if issubclass(value_type, str) else None
