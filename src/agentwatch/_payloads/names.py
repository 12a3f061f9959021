"""Decides whether a name, a key or the label of a form field marks a value as a secret."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, Literal

compile_pattern = cache(re.compile)  # compiled on first use, since most programs need few of the patterns

# Every secret name contains one of these. `prefilter.can_contain_label` must accept each of them.
NAME_HINTS = (
    *("key", "token", "secret", "pass", "pw", "auth", "cookie", "credential"),
    *("mnemonic", "phrase", "jwt", "bearer", "assertion", "verifier"),
)
# The words that make "key" a secret name when they precede it.
KEY_QUALIFIERS = (
    *("api", "access", "secret", "private", "signing", "encryption", "master", "account", "subscription"),
    *("license", "auth", "admin", "app", "client", "service", "session", "ssh", "role", "functions", "hmac"),
    *("shared", "openai", "anthropic"),
)
_SECRET_NAME = rf"""(?x)(?:
    (?:{"|".join(KEY_QUALIFIERS)})_?key(?:s|_data)?
    | (?<!page_)(?<!next_)(?<!continuation_)(?<!pagination_)(?<!sync_)(?<!max_)(?<!per_)(?<!stop_)
      (?<!eos_)(?<!bos_)(?<!pad_)(?<!first_)(?<!last_)(?<!unexpected_)token
    | (?:access|api|auth|refresh)_?tokens
    | secrets? | secret_(?:string|value|key_base) | pass_?phrase | passcode
    | passw(?:or)?d(?:s|_?(?:confirm(?:ation)?|again|repeat))?
    | (?:_|require|store|key|db|ssh)pass | (?:^|_|root|bind)pwd?
    | (?:^|_|master)auth | authorization | cookies? | credentials?
    | mnemonic(?:_?phrase)? | seed_?phrase | jwt | bearer | client_?assertion | code_?verifier
)(?:_?\d+)?$"""
# What may follow the hint in a secret name. Searching for this skips words such as "author" and "keyboard".
NAME_SUFFIX = (
    r"(?:[-_]?(?:word|wd|phrase|code|orization|data|string|value|key_base|confirmation|confirm|again|repeat"
    r"|s|d|\d{1,8}+)){0,3}+"
)
_WORD_BOUNDARY = r"(?<=[a-z0-9])(?=[A-Z])(?!P[wW](?![dD]))|[-. ]"  # a random ID may end in "Pw"

# In lower case. These have no hint in NAME_HINTS, since "pin" and "code" are part of too much ordinary text.
CODE_NAME = (
    r"(?<![a-z])(?:(?:(?:card|user|new|old)?pin|[th]?otp|cv[vc]2?)(?:[-_ ]?(?:code|number))?"
    r"|(?:mfa|2fa|sms|verification|security|recovery|backup|one[-_ ]?time|two[-_ ]?factor)[-_ ]?codes?)"
    r"(?![a-z])"
)
CODE_DIGITS = r"\d{3}(?:[ -]?\d){0,9}(?!\w|\.\d)"  # the number of a hardware pin is shorter
_CODE_HINTS = ("mfa", "2fa", "sms", "verification", "security", "recovery", "backup", "time", "factor")

# The keys of a name and value pair or a form fill, in lower case and without separators.
_KEY_PREFIX = "(?:parameter|option|field|header|variable|env|element|input|css|aria|default|string|new)?"
_LABEL_KEY = (
    "(?:name|key|id|label|selector|locator|element|ref|field|xpath|placeholder|target|header|type"
    "|description)"
)
_VALUE_KEY = "(?:values?|text(?:totype)?|keys)"
_WIDGET_SUFFIX = r"(?<=.)_(?:field|input|text_?box|box|entry)(?:_.*)?$"
_MAX_LABEL_LENGTH = 300

type KeyRole = Literal["secret", "pass", "pin", "label", "value", "data", "arguments"] | None


def has_name_hint(lowered: str) -> bool:
    for hint in NAME_HINTS:  # noqa: SIM110 (`any` doubles the cost)
        if hint in lowered:
            return True
    return False


def has_code_hint(lowered: str) -> bool:
    """Return whether `lowered` contains a substring that every name of a PIN or a one-time code has."""
    return bool(
        ("pin" in lowered and compile_pattern(r"pin(?!g)").search(lowered))
        or "otp" in lowered
        or "cv" in lowered
        or ("code" in lowered and any(map(lowered.__contains__, _CODE_HINTS)))
    )


def has_code_name(lowered: str) -> bool:
    """Return whether `lowered` contains the name of a PIN or a one-time code."""
    return has_code_hint(lowered) and compile_pattern(CODE_NAME).search(lowered) is not None


def _has_code_name_suffix(name: str) -> bool:
    return compile_pattern(CODE_NAME + r"\Z").search(name.lower()) is not None


@lru_cache(maxsize=1024)
def _is_secret_name_cached(name: str) -> bool:
    if not has_name_hint(name.lower()):
        return False
    words = compile_pattern(_WORD_BOUNDARY).sub("_", name).lower()
    if name.isupper() and words.endswith("_key"):  # as in STRIPE_KEY
        return not words.endswith(("public_key", "primary_key", "foreign_key", "cache_key", "sort_key"))
    return name != "PWD" and compile_pattern(_SECRET_NAME).search(words) is not None


def is_secret_name(name: str) -> bool:
    """Return whether `name` marks its value as a secret, as `api_key` does and `max_tokens` does not."""
    return _is_secret_name_cached(name[-64:])


def is_secret_label(label: str) -> bool:
    """Return whether `label`, a name, a caption or a selector, refers to a field that holds a secret."""
    label = label[-_MAX_LABEL_LENGTH:]
    if not (has_name_hint(label.lower()) or has_code_name(label.lower())):
        return False
    for phrase in compile_pattern(r"\w[\w -]*").findall(label):
        phrase = phrase.rstrip()
        if phrase.lower().endswith((" pass", " cookie", " cookies")):  # as in "Day pass"
            continue
        words = compile_pattern(_WORD_BOUNDARY).sub("_", phrase).lower()
        words = compile_pattern(_WIDGET_SUFFIX).sub("", words)
        if words == "pass" or is_secret_name(words) or is_secret_name(phrase) or _has_code_name_suffix(words):
            return True
    return False


def has_secret_label(entries: Iterable[tuple[Any, Any]]) -> bool:
    """Return whether one of a record's `entries` labels the record's value as a secret."""
    for key, label in entries:
        if type(key) is str and type(label) is str and classify_key(key[-64:]) == "label":
            if key.lower() == "type":  # {"type": "token"} is an event of a stream or a lexer
                if label.lower() in ("password", "secret"):
                    return True
            elif is_secret_label(label):
                return True
    return False


@lru_cache(maxsize=1024)
def classify_key(key: str) -> KeyRole:
    """Return the role of `key` in masking its record. `key` has at most 64 characters."""
    # `Binder` stores positional arguments under "*args" when their names are unknown: any may be a password.
    if is_secret_name(key) or key == "*args":
        return "secret"
    letters = key.lower().replace("_", "").replace("-", "")
    if letters == "pass":
        return "pass"
    if _has_code_name_suffix(key):
        return "pin" if letters.endswith(("pin", "pinnumber")) else "secret"
    if letters in ("args", "arguments", "argv"):
        return "arguments"
    if letters in ("data", "stringdata"):
        return "data"
    if compile_pattern(_KEY_PREFIX + _VALUE_KEY).fullmatch(letters):
        return "value"
    return "label" if compile_pattern(_KEY_PREFIX + _LABEL_KEY).fullmatch(letters) else None
