"""Tests that a secret is masked in any surrounding text and at any truncation point."""

import re
import string

from hypothesis import given
from hypothesis import strategies as st

from agentwatch._payloads import build_excerpt, build_payload, mask
from agentwatch._payloads.names import KEY_QUALIFIERS
from agentwatch._payloads.prefilter import has_token_hint
from agentwatch._payloads.secrets import _TOKEN

TEMPLATES = [
    *("sk-proj-{}", "ghp_{}", "AIza{}", "Bearer {}", "password={}", '"api_key": "{}"', "--token {}"),
    *("https://ann:{}@host", "https://host/?access_token={}", "<secret>{}</secret>"),
]
FRAGMENTS = [
    "token",
    "password",
    "key",
    "Bearer",
    "sk-",
    "://",
    "[masked]",
    "None",
    "word " * 12,
    "İ",
    "\ud800",
]
NOISE = st.lists(
    st.sampled_from([*FRAGMENTS, *"=:\"'\\ \n,.[]{}()<>-@&?"]) | st.text(max_size=2), max_size=15
)
CONTEXTS = NOISE.map("".join)
# No substring of the noise can equal a fragment of one of these secrets.
SECRETS = st.text(string.ascii_uppercase, min_size=16, max_size=60).map(lambda word: "7".join(word) + "7")


def has_secret_fragment(secret, text):
    return any(secret[offset : offset + 8] in text for offset in range(len(secret) - 7))


@given(CONTEXTS, st.sampled_from(TEMPLATES), SECRETS, CONTEXTS, st.integers(0, 200))
def test_secret_in_text_is_masked(before, template, secret, after, limit):
    text = f"{before}\n{template.format(secret)} {after}"
    assert not has_secret_fragment(secret, mask(text))
    assert not has_secret_fragment(secret, build_excerpt(text, limit))


@given(CONTEXTS, st.sampled_from(TEMPLATES), SECRETS, CONTEXTS, st.data())
def test_secret_in_structured_value_is_masked(before, template, secret, after, data):
    text = f"{before}\n{template.format(secret)} {after}"
    value = data.draw(
        st.recursive(
            st.just(text) | CONTEXTS,
            lambda inner: (
                st.lists(inner, max_size=3) | st.dictionaries(st.just(text) | CONTEXTS, inner, max_size=2)
            ),
            max_leaves=4,
        )
    )
    assert not has_secret_fragment(secret, build_payload(value).preview)


@given(
    st.sampled_from(KEY_QUALIFIERS),
    st.sampled_from(["_key", "-key", "Key", "key", "_keys"]),
    st.sampled_from(["", "the key é ", "the author passed "]),
)
def test_prefilter_accepts_every_qualified_key(qualifier, suffix, prefix):
    label = f"{prefix}{qualifier}{suffix}="
    assert mask(label + "Zq81xkYw") == label + "[masked]"


@given(st.from_regex(re.compile(_TOKEN, re.ASCII), fullmatch=True))
def test_prefilter_accepts_every_token_prefix(token):
    assert has_token_hint(token)
