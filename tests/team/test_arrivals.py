from hypothesis import given
from hypothesis import strategies as st

from agentwatch.team._arrivals import ArrivalTracker


@given(st.lists(st.integers(1, 30) | st.just(2**53)))
def test_tracker_matches_unbounded_reference(numbers):
    tracker = ArrivalTracker()
    seen = {0}
    for number in numbers:
        expected = number in seen, number not in seen and number < max(seen), max(number - max(seen) - 1, 0)
        assert tracker.record_arrival(number) == expected
        seen.add(number)


def test_gap_limit_never_classifies_new_message_as_duplicate():
    tracker = ArrivalTracker()
    for number in range(2, 10_000, 2):
        tracker.record_arrival(number)
    assert not any(tracker.record_arrival(number).duplicate for number in range(1, 10_000, 2))
