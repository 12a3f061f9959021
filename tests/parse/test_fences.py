import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentwatch import ParseError, parse

CODE = "def f():\n    return 1"


@pytest.mark.parametrize(
    "answer",
    [
        f"```python\n{CODE}\n```",
        f"Sure!\n\n```Python \n{CODE}\n``` \n\nHope that helps.",
        f"\ufeff```py\n{CODE}\n```\n".replace("\n", "\r\n"),
        f"~~~python3\n{CODE}\n~~~",
        f'```` python title="a.py"\n{CODE}\n````',
        f"```python:src/a.py\n{CODE}\n```",
        f"```{{.python}}\n{CODE}\n```",
        f"```\n{CODE}\n```",
        f"Here it is: ```python\n{CODE}\n```",
        f"```python\n{CODE}```\nDone.",
        f"```python\n{CODE}```\nRun:\n```sh\npython a.py\n```",
        f"```python\n{CODE}\n``` That is all.",
        f"```bash\npip install a\n```\n```python\n{CODE}\n```\nIt prints:\n```\n1\n```",
        "1. Write:\n   ```python\n   def f():\n       return 1\n   ```\n2. Run it.",
        "- ```python\n  def f():\n      return 1\n  ```",
        f"<think>\n```python\ndraft\n```\n</think>\n```python\n{CODE}\n```",
        f"Perhaps\n```python\ndraft\n```\n</think>\n```python\n{CODE}\n```",
        f"```python\n{CODE}\n```\nAgain:\n```python\n{CODE}\n```",
        f"**Code:**```python\n{CODE}\n```",
        f"Use `f`: ```python\n{CODE}\n```\nRun:\n```sh\nls\n```",
        f"<answer>```python\n{CODE}\n```</answer>",
        f"```python\n{CODE}\n```Hope this helps!",
        f"```python src/a.py\n{CODE}\n```",
        f"```python # a.py\n{CODE}\n```",
        f"```python {{1,3}} filename=a.py\n{CODE}\n```",
        "> ```python\n> def f():\n>     return 1\n> ```\nDone.",
        f"I use ```python``` fences.\n```python\n{CODE}\n```",
    ],
)
def test_code_accepts_fence_variants(answer):
    assert parse.code(answer, "python") == CODE


@pytest.mark.parametrize(
    "code",
    [
        'FENCE = "```"',
        'def f():\n    """Use:\n\n    ```\n    f()\n    ```\n    """',
        'PROMPT = """\n```json\n{}\n```\n"""',
        'README = """\n```\npip install a\n```\n"""\nprint(README)',
        "# strips ```\nx = 1",
        "    indented = 1\n\n    more = 2",
        "a = '\u2028\x0c'",
    ],
)
def test_code_round_trips(code):
    assert parse.code(f"```python\n{code}\n```", "py") == code


def test_code_accepts_single_line_block():
    assert parse.code("```bash ls -l```", "sh") == parse.code("```ls -l```") == "ls -l"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "empty"),
        (CODE, "no python code block"),
        ("```js\nf()\n```", "it has: javascript"),
        ("```\na\n```\n```\nb\n```", "it has: unmarked"),
        (f"Here:\n```python\n{CODE}", "line 2 is never closed"),
        ("```python\n\n```", "is empty"),
        ("```python import os\nprint(os.name)\n```", "code on its opening fence"),
        ("```python x = 1\nprint(x)\n```", "code on its opening fence"),
        ("> ```python\n> a\nb\n```", "line 1 is never closed"),
        ("```python\na\n```\n```python\nb\n```", "on lines 1, 4"),
        ("```python\na\n```\nBetter:\n```python\nb", "2 python blocks"),
        ("<think>\n```python\na\n```", "ends inside <think>"),
    ],
)
def test_parse_error_states_cause(answer, message):
    with pytest.raises(ParseError, match=message):
        parse.code(answer, "python")


def test_ambiguous_markdown_block_is_not_truncated():
    text = "# Title\n```\npip install a\n```\nMore."
    with pytest.raises(ParseError, match="four backticks"):
        parse.code(f"```markdown\n{text}\n```", "md")
    assert parse.code(f"````markdown\n{text}\n````\nThen:\n```\nls\n```", "md") == text


def test_pick_selects_block():
    answer = "```python\na\n```\n```python\nb\n```"
    assert [parse.code(answer, "python", pick=pick) for pick in ("first", "last")] == ["a", "b"]
    with pytest.raises(ValueError, match="pick must be one of"):
        parse.code(answer, pick="best")


@given(st.text("`~ \nab#", max_size=30).filter(str.strip))
def test_long_fence_encloses_arbitrary_text(code):
    fence = "`" * (code.count("`") + 3)
    assert parse.code(f"Look:\n{fence}python\n{code}\n{fence}\nDone.", "python") == code
