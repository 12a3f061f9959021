"""Finds the secrets in a text.

Each rule runs only if a substring search finds its hint, and takes time linear in the length of the text.
"""

import os
import re
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from agentwatch._payloads.formats.assignments import find_assigned_secrets
from agentwatch._payloads.formats.codes import find_code_secrets
from agentwatch._payloads.formats.commands import find_command_secrets
from agentwatch._payloads.formats.fills import find_filled_secrets
from agentwatch._payloads.formats.pairs import find_paired_secrets
from agentwatch._payloads.formats.scanning import Span, build_source
from agentwatch._payloads.formats.sql import find_sql_secrets
from agentwatch._payloads.formats.urls import find_url_secrets
from agentwatch._payloads.names import compile_pattern, has_code_name, has_name_hint, is_secret_name
from agentwatch._payloads.prefilter import TOKEN_RUN, TOKEN_RUN_TABLE, can_contain_label, has_token_hint
from agentwatch._util.cpython.environ import get_raw_environment
from agentwatch._util.process_state import ProcessService, process_state

_TOKEN = r"""(?x)(?:
    (?:sk|xox[a-z]|xapp|glpat|GOCSPX)-(?=[\w-]{0,80}?[0-9A-Z])[\w-]{16,}+
  | (?:xai|pplx|nvapi|tvly|csk|pypi|fc|pa)-(?=[\w-]{0,40}?[A-Za-z0-9]{16})[\w-]{24,}+
  | sk-[a-z]{20}[\w-]*+ | sk-(?:proj|ant|svcacct|admin|or|live|test)-[\w-]{12,}+
  | (?:[sr]k_(?:live|test)|whsec|gh[pousr]|hf|gsk|r8|npm|sk|fw|shp(?:at|ss|ca)|dop_v1)_[A-Za-z0-9]{16}\w*+
  | (?:github_pat|lsv2_[a-z]{2}|pcsk|sb_secret|dckr_pat)_[\w-]{16,}+
  | (?:AKIA|ASIA)[A-Z0-9]{16}\w*+ | AIza[\w-]{30,}+ | dapi[0-9a-f]{32}
  | (?:ya29|SG|hvs)\.[\w-]{16}[\w.-]*+
  | eyJ[\w-]{10,}+(?:\.[\w-]*+){0,4}
)"""
_TOKEN_BOUNDARY = r"(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=\[\dm)"
_SCHEME = r"(?:bearer|basic) {1,8}+([\w.~+/=-]{8,}+)"
_PRIVATE_KEY = r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----((?:[^-]++|-(?!----))*+)"


class _EnvironmentSecrets(ProcessService):
    """Caches the values of secret-named variables until one of them changes or any variable is added."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._cache: tuple[object, Callable[[Any], object], list[str]] = (None, len, [])

    def get_secrets(self) -> list[str]:
        raw = get_raw_environment()
        signature, get_values, secrets = self._cache
        try:
            # A new variable is the last key, so it changes the signature even if another was removed.
            if (next(reversed(raw), None), len(raw), get_values(raw)) == signature:
                return secrets
        except KeyError, RuntimeError:  # a variable was removed, or another thread is adding one
            pass
        raw = raw.copy()
        names = [name for name in raw if is_secret_name(os.fsdecode(name))]
        get_values = itemgetter(*names) if names else len
        secrets = [value for name, value in os.environ.copy().items() if is_secret_variable(name, value)]
        signature = (next(reversed(raw), None), len(raw), get_values(raw))
        self._cache = (signature, get_values, secrets)
        return secrets


def is_searchable(secret: str) -> bool:
    """Return whether `secret` can be masked wherever it appears."""
    # A password such as "postgres" would mask that word everywhere, which would reveal it.
    return len(secret) >= 8 and not (len(secret) < 16 and secret.isalpha() and secret.islower())


def is_secret_variable(name: str, value: str) -> bool:
    return is_searchable(value) and is_secret_name(name) and not (value[0] == "/" and os.path.exists(value))


get_environment_secrets = process_state.register(_EnvironmentSecrets()).get_secrets


def find_secrets(text: str, known_secrets: list[str]) -> list[Span]:
    """Return the sorted spans of the secrets in `text`, including `known_secrets`. Spans may overlap."""
    spans = list(_find_labeled_secrets(text)) if can_contain_label(text) else []
    runs = text.encode("ascii", "replace").translate(TOKEN_RUN_TABLE)  # one byte per character
    if runs.find(TOKEN_RUN) >= 0 and has_token_hint(text):
        spans += _find_tokens(text, runs)
    if "PRIVATE KEY" in text:
        spans += [match.span(1) for match in compile_pattern(_PRIVATE_KEY).finditer(text)]
    for secret in known_secrets:
        if secret in text:
            spans += [match.span() for match in re.finditer(re.escape(secret), text)]
    return sorted(span for span in spans if span[1] > span[0])


def _find_labeled_secrets(text: str) -> Iterator[Span]:
    source = build_source(text)
    lowered = source.lowered
    yield from find_url_secrets(source)
    yield from find_sql_secrets(source)
    yield from find_command_secrets(source)
    yield from find_code_secrets(source)
    if has_name_hint(lowered) or has_code_name(lowered):
        yield from find_assigned_secrets(source)
        if ":" in text or "=" in text or "<" in text or "(" in text or "--" in text:
            yield from find_paired_secrets(source)
            yield from find_filled_secrets(source)
    if "bearer " in lowered or "basic " in lowered:
        for match in compile_pattern(_SCHEME).finditer(lowered):
            if not _is_ordinary_word(text[slice(*match.span(1))]):
                yield match.span(1)


def _is_ordinary_word(text: str) -> bool:
    """Return whether `text` is a word of prose, as in "basic arithmetic" or "Bearer Authentication."."""
    return (
        len(text) < 20
        and compile_pattern(r"[A-Za-z][a-z]*(?:[-/][a-z]+)*\.*|[A-Z]+").fullmatch(text) is not None
    )


def _find_tokens(text: str, runs: bytes) -> Iterator[Span]:
    """Yield the spans of the API tokens in `text` that have a known prefix, searching only long `runs`."""
    token_pattern = compile_pattern(_TOKEN)
    boundary = compile_pattern(_TOKEN_BOUNDARY)
    scanned_end = 0
    while (start := runs.find(TOKEN_RUN, scanned_end)) >= 0:
        end = runs.find(b" ", start)
        end = len(text) if end < 0 else end
        position = max(scanned_end, start - 5)  # a prefix may end in a dot
        scanned_end = end
        while match := token_pattern.search(text, position, end):
            if boundary.match(text, match.start()) or _is_unambiguous_token(match[0]):
                full_match = token_pattern.match(text, match.start()) or match
                yield full_match.span()
                position = full_match.end()
                scanned_end = max(end, position)
            else:
                position = match.end()


def _is_unambiguous_token(token: str) -> bool:
    """Return whether `token` is an API token even directly after a letter or digit.

    For example, the suffix of "task-1234-fix-the-build" that starts at "sk-" is not a token.
    """
    return token.startswith(("sk-proj-", "sk-ant-", "github_pat_", "ghp_")) or (
        token.startswith("sk-") and token != token.lower() and token[3:23].isalnum()
    )
