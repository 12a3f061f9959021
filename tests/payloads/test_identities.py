import sqlite3
import weakref

import pytest

from agentwatch._payloads import build_payload


class Client:
    pass


class Slotted:
    __slots__ = ("held",)


def get_identity(value):
    return build_payload(value, False).identity


@pytest.mark.parametrize("factory", [Client, Slotted, object, lambda: sqlite3.connect(":memory:")])
def test_opaque_identity_equals_only_itself(factory):
    one = factory()
    other = factory()
    assert build_payload(one, False).hash == build_payload(other, False).hash
    assert len({get_identity([one]), get_identity([one]), get_identity([other])}) == 2
    for value in (one, other):
        getattr(value, "close", int)()


@pytest.mark.parametrize("factory", [Client, Slotted, object])
def test_reused_address_has_new_identity(factory):
    identities = set()
    addresses = set()
    for _ in range(20):
        values = [factory() for _ in range(50)]
        identities.update(map(get_identity, values))
        addresses.update(map(id, values))
        del values
        get_identity(None)
    assert len(addresses) < len(identities) == 1000


@pytest.mark.parametrize("factory", [Client, Slotted])
def test_identity_releases_object_by_next_step(factory):
    value = factory()
    value.held = Client()
    held = weakref.ref(value.held)
    kept = get_identity(value)
    del value
    build_payload("the next step", False)
    assert held() is None
    assert kept != get_identity(factory())


def test_iterator_identity_is_always_unique():
    items = (number for number in range(3))
    assert get_identity(items) != get_identity(items)


def test_identity_pairs_opaque_keys_with_values():
    one = Client()
    other = Client()
    assert (
        get_identity({one: 1, other: 2})
        == get_identity({other: 2, one: 1})
        != get_identity({one: 2, other: 1})
    )
