"""Detects duplicates, gaps and reordering from the sequence numbers of one message stream."""

from bisect import bisect_right
from typing import NamedTuple

_MAX_GAPS = 1000


class Arrival(NamedTuple):
    """The classification of one received message. The field names are keys of the step's details."""

    duplicate: bool = False
    late: bool = False
    skipped: int = 0


IN_ORDER = Arrival()


class ArrivalTracker:
    __slots__ = ("_gaps", "_max_number")

    def __init__(self) -> None:
        self._max_number = 0
        self._gaps: list[range] = []

    @property
    def distinct_count(self) -> int:
        return self._max_number - sum(map(len, self._gaps))

    def record_arrival(self, number: int) -> Arrival:
        """Mark the sequence number `number` as received, and return its classification."""
        expected = self._max_number + 1
        if number == expected:
            self._max_number = number
            return IN_ORDER
        gaps = self._gaps
        if number > expected:
            self._max_number = number
            gaps.append(range(expected, number))
            arrival = Arrival(skipped=number - expected)
        else:
            index = bisect_right(gaps, number, key=lambda gap: gap.start) - 1
            if index < 0 or number not in gaps[index]:
                return Arrival(duplicate=True)
            remainders = [range(gaps[index].start, number), range(number + 1, gaps[index].stop)]
            gaps[index : index + 1] = filter(None, remainders)
            arrival = Arrival(late=True)
        if len(gaps) > _MAX_GAPS:
            # Merging the oldest gaps can miss a duplicate, but never classifies a new message as one.
            gaps[:2] = [range(gaps[0].start, gaps[1].stop)]
        return arrival
