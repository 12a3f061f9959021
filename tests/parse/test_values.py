import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentwatch import ParseError, parse


@pytest.mark.parametrize(
    "answer",
    [
        '{"a": [1]}',
        '\ufeff{\r\n  "a": [1]\r\n}\r\n',
        'Sure:\n```JSON\n{"a": [1]}\n```\nIt has the form {"a": ...}.',
        '```\n{"a": [1]}\n```',
        '```json {"a": [1]}```',
        '```json{"a": [1]}```',
        '```json\n{"a": [1]}```',
        '```{"a": [1]}\n```',
        '```json {"a":\n[1]}\n```',
        'The call is `{"a": [1]}`, as asked.',
        'As [1] and [2024-05-01] say, for x[0], row["b"] and {name} or {{name}} in [0, 1): {"a": [1]}',
        'See [2] and [docs](https://a.test).\n\n{"a": [1]}\n\n- [ ] check it',
        '```python\nb = {"b": 2}\n```\nResult: {"a": [1]}',
        '```bash\nls\n```\n```json\n{"a": [1]}\n```',
        '<think>Maybe {"a": 2}?</think>{"a": [1]}',
        '<tool_call>\n{"a": [1]}\n</tool_call>',
    ],
)
def test_json_accepts_format_variants(answer):
    assert parse.json(answer) == {"a": [1]}


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("42", 42),
        ("null", None),
        ("The primes are [2, 3, 5].", [2, 3, 5]),
        ("Result:\n[1]", [1]),
        ('{"code": "a\nb"}', {"code": "a\nb"}),
        ('Here: {"text": "```py\\n} ]\\n```"}', {"text": "```py\n} ]\n```"}),
        ('Here: {"text": "a\n```py\nb\n```\n"}', {"text": "a\n```py\nb\n```\n"}),
    ],
)
def test_json_decodes_other_value_types(answer, value):
    assert parse.json(answer) == value


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("I cannot help with that [1].", "no JSON"),
        ('Here:\n{"a": {"b": 1}, "c": [', "cut off"),
        ('[{"a": 1}, {"a": 2', "cut off"),
        ('```json\n{"a": 1}', "never closed"),
        ('Here:\n```json\n{\n"a": {"b": 1}\n"c": 2}\n```', "line 5"),
        ("{'a': [1, 2]}", "double quotes"),
        ('{a: {"b": 1}}', "double quotes"),
        ('{ // note\n"a": {"b": 1}}', "no comments"),
        ('[None, {"a": 1}]', "not valid"),
        ('{"a": 1}, "b": 2}', "not valid"),
        ('{"a": 1}\n{"a": 2}', "on lines 1, 2"),
        ('Like {"a": 1}: {"a": 2,}', "2 JSON values"),
        ('{"a": 1, "a": 2}', "two values"),
        ('{"a": NaN}', "not a finite number"),
        ("[1e999]", "not a finite number"),
        ("[" * 5000 + "]" * 5000, "nested more than 100"),
        ("[" + "1" * 5000 + "]", "cannot be used"),
    ],
    ids=lambda text: text[:30],
)
def test_parse_error_states_cause(answer, message):
    with pytest.raises(ParseError, match=message):
        parse.json(answer)


def test_pick_selects_value():
    assert parse.json('Not {"a": 1} but {"a": 2}', pick="last") == {"a": 2}


TEXT = st.text('ab`{}[]"\\\n :,', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


@given(st.dictionaries(TEXT, VALUES), st.sampled_from([None, 2]), st.data())
def test_object_is_never_partially_extracted(value, indent, data):
    text = json.dumps(value, indent=indent)
    for form in ("{}", "Here it is: {} Done.", "Here:\n```json\n{}\n```\nDone."):
        assert parse.json(form.format(text)) == value
    with pytest.raises(ParseError):
        parse.json("Here it is: " + text[: data.draw(st.integers(0, len(text) - 1))])


@pytest.mark.parametrize("answer", ['"a": 1, "b": {"c": 2}}', '\n  "tags": ["x"],\n  "n": 1\n}'])
def test_object_without_opening_brace_raises_parse_error(answer):
    with pytest.raises(ParseError, match="start is missing"):
        parse.json(answer)


def test_equal_values_with_different_formatting_are_not_ambiguous():
    assert (
        parse.json('```json\n{"a":1,"b":2}\n```\nTidied:\n```json\n{\n  "b": 2,\n  "a": 1\n}\n```')["a"] == 1
    )
