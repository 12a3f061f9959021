"""Formats a wait and a wait cycle from their recorded details."""

from collections.abc import Mapping, Sequence
from typing import Any


def format_wait_cycle(agents: Sequence[str]) -> str:
    """Format `agents` as a cycle, such as "a → b → a"."""
    return " → ".join([*agents, *agents[:1]])


def format_wait(wait: Mapping[str, Any]) -> str:
    """Return a sentence without a period for `wait`, which has the keys of `WaitDetails`."""
    name = wait.get("name", "")
    awaited_agents = " or ".join(wait.get("for", ()))
    target = {
        "lock": f"the lock {name}" + f", held by {awaited_agents}" * bool(awaited_agents),
        "message": f"a message in the empty mailbox {name}"
        + f", from {awaited_agents}" * bool(awaited_agents),
        "room": f"room in the full mailbox {name}",
        "join": f"{awaited_agents} to end",
    }.get(wait.get("on", ""), awaited_agents)
    return f"{wait.get('agent', '')} waits for {target}"
