from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from agentwatch import guard, watch_llm, watch_loop


@pytest.mark.parametrize("quarter", [Decimal("0.25"), Fraction(1, 4), np.float32(0.25)])
def test_numeric_types_are_accepted(quarter, stored):
    with watch_loop("agent"), guard.budget(np.int64(3), usd=quarter * 4) as budget, watch_llm() as step:
        step.usage(input_tokens=np.int64(7), usd=quarter)
    assert budget.left == {"cycles": 2, "usd": 0.75}
    assert (stored().usage.input_tokens, stored().usage.usd) == (7, 0.25)


@pytest.mark.parametrize("invalid_amount", [True, "2", 2j, Decimal("NaN"), Decimal(-1)])
def test_invalid_amount_is_rejected(invalid_amount):
    with pytest.raises((TypeError, ValueError), match="usd"):
        guard.budget(usd=invalid_amount)


def test_missing_token_count_defaults_to_zero():
    with watch_loop("agent") as run, watch_llm() as step:
        step.usage(input_tokens=7, output_tokens=None)
    assert (run.usage.input_tokens, run.usage.output_tokens) == (7, 0)


@pytest.mark.parametrize("name", ["budget", "failures", "timeout", "retry", "rate", "memory"])
def test_guard_without_parentheses_raises_usage_hint(name):
    with pytest.raises(TypeError, match=rf"write @guard\.{name}\("):
        getattr(guard, name)(lambda: None)
