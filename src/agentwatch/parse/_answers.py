"""Normalizes an answer and selects among candidate matches, for all parsers."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

from agentwatch.errors import ParseError

type Pick = Literal["only", "first", "last"]
_REASONING = re.compile(r"\s*+<(think|thinking)>")
_END_OF_REASONING = re.compile(r"^</think>$", re.MULTILINE)


def extract_answer(text: str, with_reasoning: bool = False) -> str:
    """Return `text` with normalized line endings and, unless `with_reasoning` is true, no reasoning."""
    answer = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not with_reasoning:
        answer = _strip_reasoning(answer)
    if not answer.strip():
        raise ParseError("The answer is empty. See whether the model called a tool or ran out of tokens.")
    return answer


def _strip_reasoning(text: str) -> str:
    """Return `text` with a leading <think> element replaced by blank lines, to preserve line numbers."""
    opening = _REASONING.match(text)
    if opening:
        reasoning, closing, answer = text.partition(f"</{opening[1]}>")
        if not closing:
            raise ParseError(f"The answer ends inside <{opening[1]}>. Allow more output tokens.")
    elif (end := _END_OF_REASONING.search(text)) and "<think>" not in text:  # the prompt opened it
        reasoning = text[: end.end()]
        answer = text[end.end() :]
    else:
        return text
    return "\n" * reasoning.count("\n") + answer


def select_candidate[T](candidates: Sequence[tuple[int, Hashable, T]], description: str, pick: Pick) -> T:
    """Return the value that `pick` selects from `candidates`, each a line number, a key and a value.

    Candidates with equal keys are duplicates, and so are not ambiguous.
    """
    if pick == "only" and len({get_content for _, get_content, _ in candidates}) > 1:
        lines = format_list(line for line, _, _ in candidates)
        raise ParseError(
            f"The answer has {len(candidates)} {description} that differ, on lines {lines}. "
            'Ask for exactly one, or pass pick="first" or pick="last".'
        )
    return candidates[-1 if pick == "last" else 0][2]


def format_list(items: Iterable[object]) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:8]) + (f" and {len(words) - 8} more" if len(words) > 8 else "")
