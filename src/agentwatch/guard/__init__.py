"""Guards. Each is a context manager and a decorator, and applies to all the steps that start in its scope."""

from agentwatch.guard._budget import Budget, budget
from agentwatch.guard._failures import failures
from agentwatch.guard._loops import loops
from agentwatch.guard._memory import memory
from agentwatch.guard._rate import rate
from agentwatch.guard._retry import retry
from agentwatch.guard._timeout.spec import timeout

__all__ = ["Budget", "budget", "failures", "loops", "memory", "rate", "retry", "timeout"]
