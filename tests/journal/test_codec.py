from hypothesis import given
from hypothesis import strategies as st

from agentwatch._journal.codec import RecordReader, encode_record
from agentwatch._records import Event

events = st.lists(
    st.builds(Event, st.just("run"), st.integers(0, 2**63 - 1), st.text(), content=st.text()), min_size=1
)


@given(events)
def test_records_round_trip(records):
    lines = RecordReader(b"".join(map(encode_record, records)))
    assert (list(lines), lines.damaged_count) == (records, 0)


@given(events, st.data())
def test_truncated_last_record_is_left_unread(records, data):
    encoded = b"".join(map(encode_record, records))
    first = RecordReader(encoded[: data.draw(st.integers(0, len(encoded)))])
    decoded = list(first)
    assert (decoded + list(RecordReader(encoded[first.end :])), first.damaged_count) == (records, 0)


@given(events, st.binary(min_size=1, max_size=60), st.data())
def test_reader_skips_only_corrupted_records(records, garbage, data):
    encoded = b"".join(map(encode_record, records))
    offset = data.draw(st.integers(0, len(encoded)))
    decoded = list(RecordReader(encoded[:offset] + garbage + encoded[offset + len(garbage) :]))
    start = 0
    for record in records:
        end = start + len(encode_record(record))
        if end <= offset or start >= offset + len(garbage):
            assert record in decoded
        start = end


@given(st.binary())
def test_arbitrary_bytes_decode_without_error(data):
    assert list(RecordReader(data)) == []


def test_excessively_nested_record_is_skipped():
    valid_event = Event("run", 1, "valid")
    deep = b'{"is":"event","run":"run","time":1,"kind":"deep","details":{"a":' + b"[" * 10**6 + b"\n"
    lines = RecordReader(deep + encode_record(valid_event))
    assert (list(lines), lines.damaged_count) == ([valid_event], 1)


def test_bom_and_crlf_are_accepted():
    records = [Event("run", number, "tick") for number in range(3)]
    lines = RecordReader(
        b"\xef\xbb\xbf" + b"".join(map(encode_record, records)).replace(b"\n", b"\r\n\r\n").rstrip()
    )
    assert (list(lines), lines.damaged_count) == (records, 0)


def test_carriage_return_terminates_line():
    records = [Event("run", number, "tick", content="a\rb") for number in range(3)]
    data = b"".join(map(encode_record, records)).replace(b"\n", b"\r")
    lines = RecordReader(data)
    assert (list(lines), lines.damaged_count, lines.end) == (records, 0, len(data))
