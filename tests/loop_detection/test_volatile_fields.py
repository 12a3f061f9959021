import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentwatch._loop_detection.volatile_fields import is_equivalent, measure_common_prefix


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("pid 99 died", "pid 100 died"),
        ("PID: 7", "PID: 8"),
        ('{"pid": 7, "up": false}', '{"pid": 8, "up": false}'),
        ("[Process ID 71] down", "[Process ID 9] down"),
        ("at 09:59:59: down", "at 10:00:00: down"),
        ("2027-01-03T23:59:59.999+00:00 down", "2027-01-04T00:00:00.001+00:00 down"),
        ("Sun Jan  3 10:00:01 2027", "Sun Jan  3 10:00:02 2027"),
        ("checked 1799000000.25", "checked 1799000001.5"),
        ("time=12.5 down", "time=13 down"),
        ("3 failed in 0.9s", "3 failed in 12.25s"),
        ("done (900 ms)", "done (1.2 s)"),
        ("real 0m59.1s", "real 1m0.2s"),
        ("took 0.5", "took 0.75"),
        ("request_id=req_7 denied", "request_id=req_8 denied"),
        ("no job 0b5c1b0e-8f0a-4c59-9d3e-2f6f3f0c8a11", "no job 7c9e6679-7425-40de-944b-e07fc1f90ae7"),
        ("trace 3fa85f64c1 failed", "trace 91b2d7e0aa failed"),
        ("<Lock at 0x7f3a2b1c>", "<Lock at 0x7f3a2c00>"),
        ("cannot write /tmp/tmpa1b_c3d4/x", "cannot write /tmp/tmpzzk9q0w2/x"),
        ("took 1ms\n" * 200, "took 22ms\n" * 200),
        (b"pid 1", b"pid 2"),
        ({"updatedAt": "yesterday", "latency_ms": 3}, {"updatedAt": "today", "latency_ms": 4.5}),
        ({"id": "3fa85f64c1"}, {"id": "91b2d7e0aa"}),
        ([{"seen": 1.8e9}], [{"seen": 1.8e9 + 1}]),
    ],
)
def test_values_differing_in_volatile_fields_are_equivalent(left, right):
    assert is_equivalent(left, right) and is_equivalent(right, left)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("page 3", "page 4"),
        ("at 40%", "at 41%"),
        ("3 failed in 0.9s", "2 failed in 0.8s"),
        ("in 0.9s, 3 failed", "in 0.8s, 2 failed"),
        ("took 5s", "took 5s and failed"),
        ("pid 7: 10 rows", "pid 7: 11 rows"),
        ("copied 12345678 bytes", "copied 12345679 bytes"),
        ("5 steps", "6 steps"),
        ("time 3", "time 4"),
        ("rapid 3", "rapid 4"),
        ("2027-01-03", "2027-01-04"),
        ("order 17", "order 18"),
        ("3fa85f64c1", "91b2d7e0aa"),
        ({"id": 17}, {"id": 18}),
        ({"items": 3, "format": "a"}, {"items": 4, "format": "a"}),
        ({"format": "a"}, {"format": "b"}),
        ({"pid": 1}, {"pid": 1, "more": 2}),
        ([1], [1, 2]),
        (1, 2),
        ("1", 1),
    ],
)
def test_values_differing_in_content_are_not_equivalent(left, right):
    assert not is_equivalent(left, right) and not is_equivalent(right, left)


texts = st.text("ab", max_size=200)


@given(texts, texts, texts)
def test_common_prefix_length_matches_linear_scan(prefix, left, right):
    expected = next(
        (index for index, pair in enumerate(zip(left, right, strict=False)) if len(set(pair)) > 1), None
    )
    assert measure_common_prefix(prefix + left, len(prefix), right, 0) == (
        min(len(left), len(right)) if expected is None else expected
    )


@given(st.text("ghjk 019:.s", max_size=60), st.text("ghjk 019:.s", max_size=60))
def test_changed_word_is_never_volatile(before, after):
    assert not is_equivalent(f"{before} up {after}", f"{before} down {after}")
