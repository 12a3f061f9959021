"""Renders findings for a terminal or a test report, with control characters escaped."""

import re
import sysconfig
import textwrap
from collections.abc import Iterator, Sequence

from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._util.terminal_escaping import escape_terminal_text

type Line = list[tuple[str, str]]  # (text, rich style) segments
type StackFrame = tuple[str, int, str]

_INDENT = "   "
_MAX_QUOTE_LENGTH = 300
_MAX_FRAMES = 4
_NONBREAKING_SPACE = "\0"  # replaces spaces in `code` during wrapping; escaped text has no NUL


def render_text(findings: Sequence[Finding], width: int | None = None) -> str:
    return "\n".join("".join(text for text, _ in line) for line in render_lines(findings, width))


def render_lines(findings: Sequence[Finding], width: int | None = None) -> Iterator[Line]:
    """Yield the styled lines of `findings`, wrapped to `width` columns unless it is None."""
    for finding in findings:
        for note in finding.notes:
            yield from _wrap_text(("", ""), note, "bold green", width)
            yield []
    for number, finding in enumerate(findings, 1):
        if number > 1:
            yield []
        yield [(f"{number}. {finding.kind}", "bold yellow")]
        yield from _wrap_text((_INDENT, ""), finding.summary, "bold", width)
        if finding.evidence or finding.stack:
            yield from ([], [(f"{_INDENT}Evidence", "dim")])
            yield from _render_evidence(finding.evidence, width)
            for file, line, function in select_relevant_frames(finding.stack):
                yield [(escape_terminal_text(f"{_INDENT}  at {function} ({file}:{line})"), "dim")]
        fixes = finding.fixes[len(finding.notes) :]
        if fixes:
            yield from ([], [(f"{_INDENT}Fixes", "dim")])
            for fix_number, fix in enumerate(fixes, 1):
                yield from _wrap_text((f"{_INDENT}  {fix_number}. ", "green"), fix, "", width)


def format_no_findings(status: str) -> str:
    healthy = {"finished": "The run finished normally", "running": "The run looks healthy so far"}
    return f"No findings. {healthy.get(status, 'No rule explains this outcome')}."


def is_library_file(file: str) -> bool:
    """Return whether `file` belongs to the standard library or an installed package."""
    installed = re.search(r"[\\/](site-packages|dist-packages|lib[\\/]python3\.\d+t?)[\\/]|^<frozen", file)
    return bool(installed) or file.startswith(sysconfig.get_path("stdlib"))


def select_relevant_frames(stack: Sequence[StackFrame]) -> list[StackFrame]:
    """Return the innermost application frames of `stack`, followed by its last frame."""
    application_frames = [frame for frame in stack[:-1] if not is_library_file(frame[0])]
    return [*application_frames, *stack[-1:]][-_MAX_FRAMES:]


def _render_evidence(evidence: Sequence[Evidence], width: int | None) -> Iterator[Line]:
    labels = [f"step {item.seq}  " if item.seq else "" for item in evidence]
    label_width = max(map(len, labels), default=0)
    previous_label = ""
    for item, label in zip(evidence, labels, strict=True):
        prefix = (
            f"{_INDENT}  {'' if label == previous_label else label:<{label_width if label else 0}}",
            "cyan",
        )
        quote = item.quote.strip()
        if len(quote) > _MAX_QUOTE_LENGTH:
            quote = f"{quote[: _MAX_QUOTE_LENGTH // 2]} ... {quote[-_MAX_QUOTE_LENGTH // 2 :]}"
        yield from _wrap_text(prefix, f"{item.text}: {quote}" if quote else f"{item.text}.", "", width)
        previous_label = label


def _wrap_text(prefix: tuple[str, str], text: str, style: str, width: int | None) -> Iterator[Line]:
    rows = [escape_terminal_text(text)]
    if width:
        protected_text = re.sub(
            r"`[^`]{1,60}`", lambda code: code[0].replace(" ", _NONBREAKING_SPACE), rows[0]
        )
        rows = textwrap.wrap(protected_text, max(width - len(prefix[0]), 20), break_on_hyphens=False)
    for row in rows:
        yield [prefix, (row.replace(_NONBREAKING_SPACE, " "), style)]
        prefix = " " * len(prefix[0]), ""
