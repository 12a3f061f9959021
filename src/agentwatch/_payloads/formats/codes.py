"""Finds PINs, one-time codes and card security codes that follow their name."""

from collections.abc import Iterator

from agentwatch._payloads.formats.scanning import Source, Span
from agentwatch._payloads.names import CODE_DIGITS, CODE_NAME, compile_pattern, has_code_name

_ASSIGNMENT = rf"""{CODE_NAME}[\\"'*]{{0,8}}+(?: ?[:=][* ]{{0,8}}+| is | )[\\"']{{0,8}}+({CODE_DIGITS})"""


def find_code_secrets(source: Source) -> Iterator[Span]:
    if has_code_name(source.lowered):
        for match in compile_pattern(_ASSIGNMENT).finditer(source.lowered):
            yield match.span(1)
