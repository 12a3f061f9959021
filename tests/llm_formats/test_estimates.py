import base64
import random

import pytest

from agentwatch._llm_formats import estimates
from agentwatch._payloads import build_payload
from agentwatch._records import Usage


@pytest.mark.parametrize("length", [40_000, 4_000_000])
def test_text_is_estimated_at_four_bytes_per_token(length):
    assert estimates.estimate_prompt_tokens(build_payload("word " * (length // 5))) == pytest.approx(
        length / 4, rel=0.01
    )


@pytest.mark.parametrize("size", [100_000, 3_000_000])
def test_base64_image_is_not_counted_as_text(size):
    image = "data:image/png;base64," + base64.b64encode(random.Random(0).randbytes(size)).decode()
    assert (
        1000
        < estimates.estimate_prompt_tokens(build_payload([{"text": "What is this?"}, {"url": image}]))
        < 2500
    )


def test_estimate_keeps_reported_counts_and_is_flagged():
    assert estimates.estimate_usage(Usage(70, 1), build_payload("hi"), 40) == Usage(70, 10, estimated_calls=1)
    assert estimates.estimate_usage(None, build_payload(None), 0).tokens > 0
