"""The validated options that all calls of one watched function share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agentwatch._core.policies import NO_POLICIES, Policies
from agentwatch._records import StepKind


@dataclass(slots=True, eq=False)
class StepOptions:
    kind: StepKind
    name: str
    policies: Policies = NO_POLICIES  # the options of middleware, such as `timeout=` and `retry=`
    is_failure: Callable[[Any], object] | None = None  # the user's `failed=` predicate
    is_polling: bool = False
    ignored_fields: tuple[str, ...] = ()
    model: str = ""
    reserve_usd: float | None = None
    last_model: str = ""  # the model that the function's last call used
