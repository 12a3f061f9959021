import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentwatch import history
from agentwatch._journal import codec, layout, search_pages
from agentwatch._records import Failure, StepEnd
from tests.support.journals import Journal, run_command_in_process


def test_search_ignores_case_and_word_order_in_any_script(store):
    run = Journal(store).start_run()
    run.add_step(input="数据库连接失败", output="Große Straße, café")
    run.add_step(status="error", error=Failure("ConnectionRefusedError", "connection", "port 5432 is shut"))

    def list_hits(text):
        return [(hit.seq, hit.field) for hit in history.search(text)]

    assert list_hits("SHUT refused") == list_hits("543") == [(2, "error")]
    assert list_hits("连接") == list_hits("库连接") == [(1, "input")]
    assert list_hits("STRASSE") == list_hits("cafe\u0301") == [(1, "output")]
    assert list_hits("shut café") == list_hits("zq") == []
    assert list_hits("é") == [(1, "output")]
    run.add_step(output="shut again")
    assert list_hits("shut") == [(3, "output"), (2, "error")]


@pytest.mark.parametrize(
    "text", ['"', "a OR b", "NEAR(", "*", "%_", "'; DROP TABLE runs; --", "-hx", "words: ^a", "\\"]
)
def test_query_syntax_is_matched_literally(text, store, capsys):
    journal = Journal(store)
    run_id = journal.start_run().end_run(output=f"before {text} after")
    journal.start_run().end_run(output="a b")
    assert [
        hit["run"] for hit in json.loads(run_command_in_process(capsys, "search", text, "--json")[1])
    ] == [run_id]


@given(st.text(min_size=1), st.data())
def test_any_substring_matches_stored_text(text, data):
    substring = text[data.draw(st.integers(0, len(text) - 1)) :][: data.draw(st.integers(1, 20))]
    with tempfile.TemporaryDirectory() as directory:
        journal = Journal(Path(directory))
        journal.start_run().end_run(output=text)
        journal.writer.close()
        if substring.strip() and search_pages.has_all_words(
            text, search_pages.normalize_text(substring).split()
        ):
            assert [hit.text for hit in history.search(substring, store=directory)] == [text]


@given(st.lists(st.text("ab \n", max_size=8), unique=True), st.lists(st.text("ab", min_size=1), min_size=1))
def test_page_returns_exactly_texts_containing_all_words(outputs, words):
    data = b"".join(codec.encode_record(StepEnd("run", 0, 1, "ok", output=output)) for output in outputs)
    found = [
        record.output
        for page in search_pages.build_pages(codec.RecordReader(data), 0)
        for first, last in search_pages.find_matching_ranges(
            [word.encode() for word in words], page.folded, page.ranges
        )
        for record in codec.RecordReader(data[first:last])
    ]
    assert found == [output for output in outputs[::-1] if all(word in output for word in words)]


def test_hits_per_run_are_limited(store):
    journal = Journal(store)
    older = journal.start_run().end_run(output="needle")
    long = journal.start_run()
    for number in range(50):
        long.add_step(output=f"needle {number}")
    assert [hit.run for hit in history.search("needle")] == [long.id] * 3 + [older]
    assert len(history.search("needle", run=long.id)) == 20
    assert len(history.search("needle", limit=None)) == 51


def test_note_is_masked_ranked_first_and_read_after_truncated_line(store, capsys):
    key = "sk-proj-" + "Ab1" * 16
    failed = Journal(store).start_run().end_run("failed", error=Failure("KeyError", "error", "no quota"))
    (store / layout.NOTES).write_text('{"run":"torn')
    assert run_command_in_process(capsys, "note", "last", "raise", "the", "quota", "of", key)[0] == 0
    _, out, err = run_command_in_process(capsys, "search", "quota")
    assert out.index("raise the quota") < out.index("no quota") and "Skipped 1 of the lines" in err
    assert key not in (store / layout.NOTES).read_text()
    assert [note.run for note in history.notes()] == [failed]
