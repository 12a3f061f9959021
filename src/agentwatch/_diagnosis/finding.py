"""The result types of the diagnosis rules."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class Rank(IntEnum):
    """The proximity of a finding to the root cause. Lower values sort first."""

    CAUSE = 0  # caused the outcome, such as a loop that exhausted a budget
    OUTCOME = 1  # how the run ended, or its current state
    SECONDARY = 2  # cost time or money without determining the outcome


@dataclass(frozen=True, slots=True)
class Evidence:
    """One observation that supports a finding.

    Attributes:
        text: The description of the observation.
        quote: An excerpt of a payload or an error message. Empty under `capture="none"`.
        seq: The sequence ID of the step that it refers to, or 0 if there is none.
    """

    text: str
    quote: str = ""
    seq: int = 0


@dataclass(slots=True)
class Finding:
    """One likely cause of a run's failure, stall or cost.

    Any text field can contain application names or payloads, so escape it before display.

    Attributes:
        kind: The type of the finding, such as "loop" or "rate_limit".
        summary: A description of the cause, in complete sentences.
        steps: The sequence IDs of all steps involved.
        fixes: Suggested fixes, best first. Code is enclosed in backticks.
        evidence: The observations that support the finding.
        stack: Stack frames as (file, line, function), innermost last.
        rank: The primary sort key; lower values sort first.
        weight: The sort key within a rank; higher values sort first.
        subject: An identifier of what failed, stable across runs that fail in the same way.
        notes: Stored notes on how this failure was fixed before. They are also the first items of `fixes`.
    """

    kind: str
    summary: str
    steps: list[int] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    stack: list[tuple[str, int, str]] = field(default_factory=list)
    rank: Rank = Rank.OUTCOME
    weight: float = 0.0
    subject: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def signature(self) -> str:
        """The key under which notes are stored. It is equal for runs that fail in the same way."""
        return f"{self.kind}:{self.subject}"

    def to_json(self) -> dict[str, Any]:
        """Convert the finding to the form that `agentwatch why --json` prints.

        Returns:
            A JSON-serializable dict with the keys kind, summary, steps, fixes, notes, evidence and stack.
        """
        return {
            "kind": self.kind,
            "summary": self.summary,
            "steps": self.steps,
            "fixes": self.fixes,
            "notes": self.notes,
            "evidence": [
                {"seq": item.seq or None, "text": item.text, "quote": item.quote} for item in self.evidence
            ],
            "stack": [{"file": file, "line": line, "function": name} for file, line, name in self.stack],
        }
