"""Tests hashes and previews of the built-in types that Python 3.13 to 3.15 added."""

import string
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentwatch._payloads import PARTIAL_HASH_PREFIX, build_payload


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.text() | st.integers(), st.integers() | st.lists(st.text())))
def test_frozendict_hashes_like_an_equal_dict(entries):
    assert build_payload(frozendict(reversed(entries.items()))).hash == build_payload(entries).hash


def test_frozendict_subclass_is_read_without_its_methods():
    class Settings(frozendict):
        items = keys = __iter__ = __len__ = __getitem__ = None

    assert build_payload(Settings(a=1)).hash == build_payload({"a": 1}).hash
    assert build_payload(Settings(a=1)).preview == '{"a":1}'


def test_frame_locals_hash_like_a_dict():
    def get_locals(count):
        return sys._getframe().f_locals

    assert build_payload(get_locals(1)).hash == build_payload({"count": 1}).hash


def test_different_values_have_different_complete_hashes():
    def build_values():
        templates = [t"a{count}" for count in (1, 2)]
        templates += [t"a{1}", t"b{1}", t"a{1!r}", t"a{1:>2}", t"a1"]
        return [*templates, *templates[0].interpolations, sentinel("A"), sentinel("B"), "A", "a1"]

    hashes = [build_payload(value).hash for value in build_values()]
    assert hashes == [build_payload(value).hash for value in build_values()]
    assert len(set(hashes)) == len(hashes)
    assert not any(digest.startswith(PARTIAL_HASH_PREFIX) for digest in hashes)


name = "Ann"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (frozendict(a=1, token="b"), '{"a":1,"token":"[masked]"}'),
        ([sentinel("UNSET")], "[UNSET]"),
        (t"Hello {name}, {[1, 2]}", 't"Hello {name="Ann"}, {[1, 2]=[1,2]}"'),
        (t"mysql -p{name} shop", 't"mysql -p{name="[masked]"} shop"'),
        (string.Template("$a"), "<Template>"),
    ],
)
def test_preview_formats_value(value, expected):
    assert build_payload(value).preview == expected
