"""Requests a fix from the user's model. The proposed code is never applied or executed."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from agentwatch._diagnosis.fix_prompt import build_fix_prompt
from agentwatch._journal.store import Store
from agentwatch._stored_runs import StoredRun
from agentwatch._util import validation
from agentwatch.history._hash_keys import get_reader_key
from agentwatch.history._rehashing import rehash_run
from agentwatch.history._shared import StoreArgument, open_store
from agentwatch.history._why import diagnose_with_notes, iter_related_runs
from agentwatch.parse._fences import find_blocks


@dataclass(frozen=True, slots=True)
class SuggestedFix:
    """A model's proposed fix.

    Attributes:
        explanation: The response without the proposed code.
        code: The proposed code, or None if there is none or it is truncated.
        answer: The complete response.
        prompt: The complete prompt.
    """

    explanation: str
    code: str | None
    answer: str
    prompt: str


def suggest_fix(
    run: str | StoredRun, ask: Callable[[str], str | None], *, store: StoreArgument = None
) -> SuggestedFix:
    """Send the prompt of `agentwatch why --prompt` to a model, and parse the response.

    Args:
        run: An ID prefix, "last" or a loaded run.
        ask: A synchronous function that takes the prompt and returns the model's response.
        store: The store directory, by default the configured one.

    Returns:
        The explanation and the proposed code, which is neither applied nor executed.

    Raises:
        TypeError: `ask` is not a synchronous callable, or returns neither a string nor None.
        RunNotFound: `run` matches no run, or more than one.
    """
    if not callable(ask) or inspect.iscoroutinefunction(ask):
        raise TypeError(f"ask must be a plain function from a prompt to the model's answer, not {ask!r}")
    with open_store(store) as reader:
        stored = (
            run if isinstance(run, StoredRun) else reader.load_run(validation.validate_string("run", run))
        )
        prompt = build_prompt(reader, stored)
    answer = ask(prompt)
    if not isinstance(answer, str | None):
        raise TypeError(f"ask must return the text of the model's answer, not {type(answer).__name__}")
    return _parse_response(answer or "", prompt)


def build_prompt(store: Store, run: StoredRun) -> str:
    """Return the fix prompt for `run`. It is sent to a model, so it contains exported hashes."""
    key = get_reader_key(store)
    exported = rehash_run(run, key)
    related_runs = (rehash_run(related_run, key) for related_run in iter_related_runs(store, run))
    return build_fix_prompt(exported, diagnose_with_notes(store, exported, related_runs))


def _parse_response(answer: str, prompt: str) -> SuggestedFix:
    lines = answer.replace("\r\n", "\n").split("\n")
    blocks = list(find_blocks(lines))
    # Quoted faulty code precedes the fix, and a shell command often follows it.
    code = [block for block in blocks if block.language == "python"] or blocks
    if not code or not code[-1].closed or not code[-1].text.strip():
        return SuggestedFix(answer.strip(), None, answer, prompt)
    fix = code[-1]
    surrounding_text = ("\n".join(part).strip() for part in (lines[: fix.first], lines[fix.last + 1 :]))
    return SuggestedFix("\n\n".join(filter(None, surrounding_text)), fix.text + "\n", answer, prompt)
