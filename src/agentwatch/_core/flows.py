"""Assigns flow IDs. A flow is one sequence of steps: a thread, a task, or a job in a pool."""

import itertools
from contextvars import ContextVar

NO_FLOW = (0, 0)
current_flow: ContextVar[tuple[int, int]] = ContextVar("agentwatch_flow", default=NO_FLOW)  # task ID, flow ID
_flow_ids = itertools.count(1)


def get_flow_id(task_id: int) -> int:
    """Return the ID of the current flow. Unlike `task_id`, it is never reused."""
    owner_id, flow_id = current_flow.get()
    if owner_id != task_id:
        flow_id = next(_flow_ids)
        current_flow.set((task_id, flow_id))
    return flow_id
