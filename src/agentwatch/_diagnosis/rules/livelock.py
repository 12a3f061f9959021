"""Reports agents that exchanged messages in a cycle without progress."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import join_names
from agentwatch._diagnosis.rules.loop import format_halt_summary
from agentwatch._diagnosis.team_analysis import TeamAnalysis
from agentwatch._diagnosis.traffic import Message
from agentwatch._util.wait_graph import find_terminal_cycles

_MAX_EVIDENCE_ITEMS = 6
_RECENT_MESSAGE_COUNT = 1000


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    halts = [
        halt for halt in context.halts if halt.reason == "loop" and halt.details.get("pattern") == "livelock"
    ]
    if not halts:
        return
    halt = max(reversed(halts), key=lambda halt: halt.is_final)
    team = TeamAnalysis.get_or_create(context)
    earlier_messages = [message for message in team.traffic.messages if message.first.time <= halt.time]
    halt_agents = halt.details.get("agents", [])
    last = _find_last_cycle_messages(earlier_messages[-_RECENT_MESSAGE_COUNT:], halt_agents)
    agents = list(dict.fromkeys([*halt_agents, *(message.sender for message in last)]))
    cycle_text = f" The full cycle is {', '.join(agents)}." if len(agents) > len(halt_agents) else ""
    yield Finding(
        "livelock",
        format_halt_summary(halt) + cycle_text,
        halt.steps,
        [
            f"Give one of {join_names(agents)} the final decision: after two or three rounds it decides, "
            "or asks a person.",
            "Tell the agents what has been tried: put `current_run().advice()` in the next prompt.",
            "If this many messages are expected, allow more rounds: `with guard.loops(rounds=10):`.",
        ],
        [_describe_message(message, team) for message in last[-_MAX_EVIDENCE_ITEMS:]],
        rank=Rank.CAUSE if context.exhausted_unit is not None else halt.rank,
        weight=1.0,
        subject=",".join(sorted(agents)),
    )


def _find_last_cycle_messages(messages: list[Message], halt_agents: list[str]) -> list[Message]:
    """Return the last of `messages` for each pair of agents in the cycle.

    A guard observes only its own run's messages, so the cycle can include more than `halt_agents`.
    """
    seen: set[tuple[str, str, str]] = set()
    last: dict[tuple[str, str], Message] = {}
    repeats: dict[str, list[str]] = {}
    for message in messages:
        pair = message.sender, message.recipient
        last.pop(pair, None)
        last[pair] = message
        message_key = (*pair, message.first.input_hash)
        if message_key in seen:
            repeats.setdefault(message.sender, []).append(message.recipient)
        seen.add(message_key)
    cycle_agents = {
        *halt_agents,
        *(
            agent
            for component in find_terminal_cycles(repeats)
            if set(component) & set(halt_agents)
            for agent in component
        ),
    }
    return [message for pair, message in last.items() if cycle_agents.issuperset(pair)]


def _describe_message(message: Message, team: TeamAnalysis) -> Evidence:
    seq = next(iter(team.get_message_seqs([message])), 0)
    return Evidence(f"{message.sender} sent to {message.recipient}", message.first.input, seq)
