"""Finds passwords that a command receives without a secret name: after a short option, or on stdin."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from agentwatch._payloads.formats.scanning import (
    QUOTE,
    Rule,
    Source,
    Span,
    apply_rules,
    build_source,
    find_literal,
)
from agentwatch._payloads.names import compile_pattern

# Between two arguments, in a shell or in a list as Python or JSON prints it.
_SPACE = rf"(?:[ \t]++|{QUOTE}, ?(?={QUOTE}))"
_ARGUMENTS = r"(?:[^\n|;&]|(?:(?<=\\)|(?<=\r{3}))\n){0,300}?"
_VALUE = rf"(?:{_SPACE}|=)?+(?!-)"
_USER = rf"{_VALUE}(?:{QUOTE})?+[^\s:%]{{0,256}}+"

# The start of a command's name, and what comes between its other arguments and the password.
_OPTIONS = {
    **dict.fromkeys(("mysql", "mariadb", "7z"), rf"-p(?!{_SPACE}|(?:rint[0f]?|rune|ath|erm)(?!\S))"),
    **dict.fromkeys(("mongo", "cqlsh", "twine"), rf"-p{_VALUE}"),
    **dict.fromkeys(("sqlcmd", "bcp", "zip", "unzip", "mosquitto_", "ipmitool"), rf"-P{_VALUE}"),
    **dict.fromkeys(("redis-cli", "valkey-cli"), rf"-a{_VALUE}"),
    "ldap": rf"-w{_VALUE}",
    "ssh-keygen": rf"-[NP]{_VALUE}",
    "openssl": rf"-(?:k{_SPACE}|pass(?:in|out)?{_SPACE}(?:{QUOTE})?pass:)",
    "smbclient": rf"-U{_USER}%",
    "curl": rf"(?:(?:-[a-zA-Z]{{0,4}}?[uU]|--(?:proxy-)?user(?!-)){_USER}:|-b{_SPACE}(?=\S{{1,100}}=))",
}
_PATTERNS = {
    name: rf"{name}(?<![\w.-]{name})[\w.-]{{0,20}}+{_ARGUMENTS}(?<=[\s\"']){option}"
    for name, option in _OPTIONS.items()
} | {
    "login": rf"""(?x)\b(?:docker|podman|buildah|skopeo|oras|registry|az|oc|cf){_SPACE}(?:{QUOTE})?login"""
    rf"""{_ARGUMENTS}(?<=[\s"'])-p{_VALUE}""",
    "sshpass": rf"sshpass{_SPACE}(?:{QUOTE})?-p{_VALUE}",
    "htpasswd": r"htpasswd (?=-\w{0,8}b)(?:[^\s|;&>]{1,200}+(?<!,) ){2,6}(?=[^\s|;&>])",
    "SecureString": r"ConvertTo-SecureString (?:-(?:String|AsPlainText|Force) )*+",
    "secret set": rf"secret set {_ARGUMENTS}(?<= )(?:-b|--body){_VALUE}",
}
_READS_PASSWORD = r"(?:sudo -s\b|(?:sudo )?(?:ch)?passwd\b|[^\n|]{0,200}?--(?:password-stdin|with-token))"
_RULES = (Rule("echo ", rf"echo (?:-[ne] )?(?=[^\n|]{{1,2048}}+\| ?{_READS_PASSWORD})"),)
# Part of every match of `_PATTERNS`, and much cheaper to search for.
_OPTION = r"""-(?:SecureS|(?<=[\s"']-)(?:[pPawkNS]|[a-zA-Z]{0,8}[uUb]|-(?:user|proxy|body)))"""


def can_contain_command(text: str) -> bool:
    return compile_pattern(_OPTION).search(text) is not None and (
        "sudo -S" in text or any(map(text.__contains__, _PATTERNS))
    )


def find_command_secrets(source: Source) -> Iterator[Span]:
    if "|" in source.text:
        yield from apply_rules(_RULES, source)
    if not can_contain_command(source.text):
        return
    for hint, pattern in _PATTERNS.items():
        position = 0
        if hint in source.text:
            while match := compile_pattern(pattern).search(source.text, position):
                span = find_literal(source, match.end())
                position = span[1]
                yield span


def find_secret_arguments(arguments: list[str]) -> Iterator[int]:
    """Yield the indexes of the `arguments` of a command that hold a password."""
    # Each argument stays one word. One that is a whole command is masked as text.
    words = [compile_pattern(r"""[\s"'|;&]""").sub("_", argument[:256]) for argument in arguments]
    ends = list(accumulate(len(word) + 1 for word in words))
    for start, end in find_command_secrets(build_source(" ".join(words))):
        if end > start:
            yield bisect_right(ends, start)
