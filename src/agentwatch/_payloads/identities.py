"""Distinguishes opaque objects by identity, without reading them or keeping them alive."""

import sys
import weakref
from collections.abc import Hashable, Iterator

from agentwatch._util.process_state import ProcessService, process_state

_MAX_PINS = 64


class _WeakIdentity:
    """An identity token that compares weak references by identity.

    `weakref.ref` returns the same reference object for a referent as long as that reference exists.
    """

    __slots__ = ("_reference",)

    def __init__(self, value: object) -> None:
        self._reference = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WeakIdentity) and other._reference is self._reference

    def __hash__(self) -> int:
        return id(self._reference)


class _Pin:
    """Holds an object that does not support weak references, so that its `id` cannot be reused."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: object) -> None:
        self.value = value

    def get_reference_count(self) -> int:
        return sys.getrefcount(self.value)


_UNSHARED_REFERENCE_COUNT = _Pin(object()).get_reference_count()


class _PinRegistry(ProcessService):
    """Holds a weak reference to each live pin, by the `id` of the pinned object."""

    def __init__(self) -> None:
        self.pins: dict[int, weakref.ref[_Pin]] = {}


pins = process_state.register(_PinRegistry()).pins


def get_identity_token(value: object) -> Hashable:
    """Return a token that is equal only to other tokens of `value`."""
    if issubclass(type(value), Iterator):
        return object()  # an iterator yields different items on each use
    try:
        return _WeakIdentity(value)
    except TypeError:
        pass
    reference = pins.get(id(value))
    pin = reference() if reference else None
    if pin is None or pin.value is not value:
        pin = _Pin(value)
        if len(pins) >= _MAX_PINS:
            return object()
        pins[id(value)] = weakref.ref(pin)
    return pin


def release_pins() -> None:
    """Release each pinned object that has no other reference, so that a dropped connection is closed."""
    for key, reference in pins.copy().items():
        pin = reference()
        if pin is None or pin.get_reference_count() <= _UNSHARED_REFERENCE_COUNT:
            pins.pop(key, None)
            if pin is not None:
                pin.value = None
