import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from agentwatch import history, watch_loop, watch_tool
from agentwatch._diagnosis.fix_prompt import MAX_PROMPT_LENGTH

KEY = "sk-proj-" + "a1B2c3D4" * 6
KEY_LINE = "MIIEvQ7x" * 8


def record_crash(directory, source):
    path = directory / "prices.py"
    path.write_text(source)
    with suppress(Exception), watch_loop("agent"):
        with watch_tool("lookup", input="pears") as step:
            step.output({"pears": 0})
        runpy.run_path(str(path))
    return path


def get_prompt():
    return history.suggest_fix("last", lambda _: "").prompt


def test_prompt_has_findings_traceback_source_and_steps(tmp_path, cli):
    record_crash(tmp_path, "def each(total):\n    return total / 0\n\neach(3)\n")
    text = get_prompt()
    for part in ("1. crashed", 'prices.py", line 2, in each', ">    2      return total / 0", '{"pears":0}'):
        assert part in text
    assert cli("why", "--prompt").stdout == text + "\n"


def test_prompt_masks_secrets_and_keeps_line_numbers(tmp_path):
    pem = "-----BEGIN PRIVATE KEY-----\n" + f"{KEY_LINE}\n" * 30 + "-----END PRIVATE KEY-----"
    record_crash(tmp_path, f'PEM = """{pem}"""\nKEY = "{KEY}"\nraise ValueError(KEY)\n')
    text = get_prompt()
    assert KEY not in text and KEY_LINE not in text
    assert ">   34  raise ValueError(KEY)" in text


def test_prompt_length_is_bounded(tmp_path):
    padding = f"# {'long ' * 2000}\n" * 30
    calls = "".join(f"{padding}def f{n}():\n    f{n + 1}()\n" for n in range(5))
    with suppress(NameError), watch_loop("agent"):
        for number in range(50):
            with watch_tool("x" * 500, input=f"{number} in " * 9000) as step:
                step.output(f"{number} out " * 9000)
        (tmp_path / "deep.py").write_text(calls + "f0()")
        runpy.run_path(str(tmp_path / "deep.py"))
    text = get_prompt()
    assert len(text) <= MAX_PROMPT_LENGTH
    assert "    f5()" in text


def test_prompt_omits_deleted_source(tmp_path):
    record_crash(tmp_path, "1 / 0").unlink()
    assert "Source of <module>" not in get_prompt()


@pytest.mark.parametrize(
    ("answer", "explanation", "code"),
    [
        ("Zero.\n```python\nx = 1\n```\nDone.", "Zero.\n\nDone.", "x = 1\n"),
        (
            "```py\nold\n```\n```py\nnew\n```\n```sh\npytest\n```",
            "```py\nold\n```\n\n```sh\npytest\n```",
            "new\n",
        ),
        ("Add credit.", "Add credit.", None),
        ("Cut off:\n```python\nx = (", "Cut off:\n```python\nx = (", None),
        (None, "", None),
    ],
)
def test_response_is_split_into_explanation_and_code(answer, explanation, code, tmp_path):
    record_crash(tmp_path, "1 / 0")
    fix = history.suggest_fix("last", lambda _: answer)
    assert (fix.explanation, fix.code) == (explanation, code)


def test_suggested_code_is_not_applied_or_executed(tmp_path):
    path = record_crash(tmp_path, "1 / 0")
    fix = history.suggest_fix("last", lambda _: f"```python\nopen({str(path)!r}, 'w').close()\n```")
    assert fix.code
    assert path.read_text() == "1 / 0"


def test_non_string_response_raises_type_error(tmp_path):
    record_crash(tmp_path, "1 / 0")
    with pytest.raises(TypeError, match="not dict"):
        history.suggest_fix("last", lambda _: {"text": "Hi"})


def test_repair_example_fixes_its_code(stored):
    example = Path(__file__).parents[2] / "examples" / "repair.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert "The tests pass" in result.stdout
    assert [step.status for step in stored().steps if step.start.name == "run_tests"] == ["error", "ok"]
