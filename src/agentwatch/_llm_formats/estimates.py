"""Estimates token counts from byte sizes, for reservations and for calls that report no usage."""

import math
import re
from itertools import groupby, repeat

from agentwatch._payloads import Payload
from agentwatch._records import Usage

BYTES_PER_TOKEN = 4
ATTACHMENT_TOKENS = 1500  # the approximate cost of a large image, regardless of its size in bytes
_SAMPLE_STRIDE = 2048
_BASE64_PATTERN = re.compile(rb"[A-Za-z0-9+/]{256}")


def estimate_tokens(byte_count: int) -> int:
    return math.ceil(byte_count / BYTES_PER_TOKEN)


def estimate_prompt_tokens(prompt: Payload) -> int:
    """Return the estimated tokens of `prompt`, at least 1.

    Base64 attachments are detected by sampling, so that a long history is not scanned again.
    """
    data = prompt.data
    text_size = prompt.size
    attachment_count = 0
    if text_size > 8 * _SAMPLE_STRIDE:
        matches = map(_BASE64_PATTERN.match, repeat(data), range(0, len(data), _SAMPLE_STRIDE))
        samples = list(map(bool, matches))
        if True in samples and b"base64" in data:
            text_size -= _SAMPLE_STRIDE * sum(samples)
            attachment_count = sum(is_base64 for is_base64, _ in groupby(samples))
    return max(estimate_tokens(text_size), 1) + attachment_count * ATTACHMENT_TOKENS


def estimate_usage(reported: Usage | None, prompt: Payload, output_size: int) -> Usage:
    """Return `reported` with its missing counts estimated from `prompt` and `output_size`, in bytes."""
    reported = reported or Usage()
    return reported + Usage(
        0 if reported.input_tokens else estimate_prompt_tokens(prompt),
        max(estimate_tokens(output_size) - reported.output_tokens, 0),
        estimated_calls=1,
    )
