"""Escapes the characters that a terminal would interpret."""

import re

# Control characters, line separators, marks that reorder text, and lone surrogates.
_UNSAFE_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_terminal_text(text: str, *, lines: bool = False) -> str:
    """Return `text` with control characters escaped. If `lines` is true, line breaks are kept."""
    if lines:
        return "\n".join(escape_terminal_text(line.expandtabs(4)) for line in re.split("\r?\n", text))
    return _UNSAFE_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
