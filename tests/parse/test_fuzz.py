"""Property tests of the parsers on arbitrary answers."""

import json

from hypothesis import given
from hypothesis import strategies as st

from agentwatch import ParseError, parse

FRAGMENTS = [
    "```",
    "````",
    "~~~",
    "json",
    "py",
    "# ",
    "## ",
    "**",
    "Plan",
    "<a>",
    "</a>",
    "<think>",
    "</think>",
]
FRAGMENTS += [
    "---",
    "===",
    "1. ",
    '"a"',
    "null",
    "1e999",
    "9" * 5000,
    "\x00",
    "\u2028",
    *'{}[]"\\:,1 \t\n\n\n',
]
ANSWERS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=30).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | ANSWERS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANSWERS, inner, max_size=3),
    max_leaves=6,
)
PARSERS = st.sampled_from([parse.code, parse.json, parse.sections])


def get_parse_outcome(parser, answer):
    try:
        return parser(answer)
    except ParseError as error:
        assert len(str(error)) < 1000
        return ParseError


@given(ANSWERS, PARSERS)
def test_bom_and_crlf_do_not_change_result(answer, parser):
    answer = answer.replace("\r", "").lstrip("\ufeff")
    assert get_parse_outcome(parser, "\ufeff" + answer.replace("\n", "\r\n")) == get_parse_outcome(
        parser, answer
    )


@given(ANSWERS, ANSWERS)
def test_code_and_sections_contain_only_input_text(before, inside):
    answer = f"{before}\n## Plan\n```\n{inside}\n```".replace("\r", "")
    code = get_parse_outcome(parse.code, answer)
    sections = get_parse_outcome(parse.sections, answer)
    texts = ([] if code is ParseError else [code]) + ([] if sections is ParseError else [*sections.values()])
    assert [line for text in texts for line in text.split("\n") if line not in answer] == []


@given(VALUES, st.sampled_from(["{}", "```json\n{}\n```", "Here it is:\n```\n{}\n```\nDone."]), st.booleans())
def test_json_with_arbitrary_strings_round_trips(value, template, indent):
    text = json.dumps({"value": value}, indent=indent or None, ensure_ascii=False)
    assert parse.json(template.format(text)) == {"value": value}


@given(VALUES, st.data())
def test_truncated_json_returns_no_nested_value(value, data):
    text = json.dumps({"value": value})
    assert (
        get_parse_outcome(parse.json, "Here: " + text[: data.draw(st.integers(0, len(text) - 1))])
        is ParseError
    )
