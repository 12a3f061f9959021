"""Extracts code, JSON and sections from a model's answer, or raises `ParseError`.

Inside a run, each call is a step that stores the text of the answer and counts toward `guard.failures`.
"""

from collections.abc import Callable
from typing import Any, cast, get_args

from msgspec.structs import replace

from agentwatch._core import wrappers
from agentwatch._core.state import get_context
from agentwatch._core.step import Step
from agentwatch._core.step_options import StepOptions
from agentwatch._payloads import build_excerpt
from agentwatch._util import validation
from agentwatch.errors import ParseError
from agentwatch.parse._answers import Pick, extract_answer
from agentwatch.parse._fences import find_code
from agentwatch.parse._headings import find_sections
from agentwatch.parse._values import find_json

__all__ = ["ParseError", "code", "json", "sections"]

_MAX_STORED_LENGTH = 8000


def code(text: str | None, language: str | None = None, *, pick: Pick = "only") -> str:
    """Extract a fenced code block from a model's answer.

    Args:
        text: The model's answer. None is treated as an empty answer.
        language: The language of the block, or an alias such as "py". None matches any block.
        pick: Which block to return if several differ: "first" or "last". With "only", that is an error.

    Returns:
        The content of the block, without its fences.

    Raises:
        ParseError: No block matches, or the block is empty, unclosed or ambiguous.
        TypeError: An argument has the wrong type, or `language` is empty.
        ValueError: `pick` has an invalid value.
    """
    if language is not None:
        validation.validate_string("language", language)
    validation.validate_choice("pick", pick, get_args(Pick.__value__))
    return _run_parser("code", text, lambda answer: find_code(answer, language, pick))


def json(text: str | None, *, pick: Pick = "only") -> Any:
    """Extract a JSON value: the entire answer, a fenced block, or an object or array embedded in prose.

    Args:
        text: The model's answer. None is treated as an empty answer.
        pick: Which value to return if several differ: "first" or "last". With "only", that is an error.

    Returns:
        The decoded value.

    Raises:
        ParseError: The JSON is missing, invalid, truncated or ambiguous.
        TypeError: `text` is neither a string nor None.
        ValueError: `pick` has an invalid value.
    """
    validation.validate_choice("pick", pick, get_args(Pick.__value__))
    return _run_parser("json", text, lambda answer: find_json(answer, pick))


def sections(text: str | None, *names: str) -> dict[str, str]:
    """Split a model's answer into sections by its headings or tags.

    Args:
        text: The model's answer. None is treated as an empty answer.
        *names: The sections to return, matched case-insensitively. By default, all are returned.

    Returns:
        The text of each section, by name.

    Raises:
        ParseError: The answer has no sections, or a requested section is missing, repeated or unclosed.
        TypeError: An argument has the wrong type, or a name is empty.
    """
    for name in names:
        validation.validate_string("A section's name", name)
    with_reasoning = any(name.casefold() in ("think", "thinking") for name in names)
    return _run_parser("sections", text, lambda answer: find_sections(answer, names), with_reasoning)


def _run_parser[T](
    name: str, text: str | None, parser: Callable[[str], T], with_reasoning: bool = False
) -> T:
    # Clients return None for an answer without text, so None causes a ParseError and not a TypeError.
    if text is not None and not isinstance(text, str):
        raise TypeError(f"text must be the text of the model's answer, not {type(text).__name__}")

    def parse_answer() -> T:
        return parser(extract_answer(text or "", with_reasoning))

    run = get_context().run
    if run is None:
        return parse_answer()
    details = {"llm_step": run.last_llm_seq} if run.last_llm_seq else None
    return cast(
        T, wrappers.run_operation(_ParseStep(StepOptions("parse", name), text or "", details), parse_answer)
    )


class _ParseStep(Step):
    def prepare(self) -> None:
        super().prepare()
        if self.run.runtime.stores_previews:  # the cause of a failure can be anywhere in the answer
            self.input = replace(self.input, preview=build_excerpt(self.arguments, _MAX_STORED_LENGTH))
