"""Reports an agent that sent far more messages than all other agents together."""

from collections import Counter
from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._diagnosis.team_analysis import TeamAnalysis

_MIN_MESSAGE_COUNT = 30
_MIN_SHARE = 0.8  # a dispatcher that receives one reply per message sends 50%


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    team = TeamAnalysis.get_or_create(context)
    all_messages = team.traffic.messages
    senders = Counter(message.sender for message in all_messages)
    if len(senders) < 2:  # a pipeline has a single sender by design
        return
    agent, sent_count = senders.most_common(1)[0]
    messages = [message for message in all_messages if message.sender == agent]
    if sent_count < max(_MIN_MESSAGE_COUNT, _MIN_SHARE * len(all_messages)):
        return
    steps = team.get_message_seqs(messages)
    if not steps:
        return
    if (
        sum(step.start.kind == "tool" for run in (context.run, *context.related) for step in run.steps)
        >= sent_count / 2
    ):
        return  # given this many tool calls, the messages were jobs or results
    evidence = [
        Evidence(
            f"{agent} sent {pair.recipient} {len(pair.messages):,} of them, {pair.per_second:,.1f} a second"
        )
        for pair in team.traffic.pairs
        if pair.sender == agent
    ][:3]
    repeats = sent_count - len({message.first.input_hash for message in messages})
    if repeats:
        evidence.append(Evidence(f"{repeats:,} of them repeated an earlier one"))
    evidence.append(
        Evidence(
            "The last was", messages[-1].first.input, next(iter(team.get_message_seqs(messages[-1:])), 0)
        )
    )
    yield Finding(
        "chatty_agent",
        f"{agent} sent {sent_count:,} of the team's {len(all_messages):,} messages "
        f"({sent_count / len(all_messages):.0%}).",
        steps,
        [
            f"Have {agent} batch its updates, or send one only when something has changed.",
            "Send each message only to the agents that act on it: every one that a model reads costs tokens.",
        ],
        evidence,
        rank=team.rank,
        weight=0.4,
        subject=agent,
    )
