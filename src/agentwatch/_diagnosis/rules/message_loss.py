"""Reports messages that were lost or delivered more than once."""

from collections.abc import Iterator

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import format_times, join_names
from agentwatch._diagnosis.team_analysis import TeamAnalysis
from agentwatch._diagnosis.traffic import Message, Pair
from agentwatch._diagnosis.wait_cycles import get_wait_details
from agentwatch._formatting import format_count

_MAX_EVIDENCE_ITEMS = 5
_MAX_TRANSIT_SECONDS = 1.0  # a more recent message may still be in transit


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    team = TeamAnalysis.get_or_create(context)
    pairs = [
        pair
        for pair in team.traffic.pairs
        if team.get_message_seqs(pair.messages) or _is_awaited(pair, context, team)
    ]
    awaited = [
        message
        for pair in pairs
        if pair.unread and _is_awaited(pair, context, team)
        for message in pair.messages
        if message.unread and _is_overdue(message, context)
    ]
    lost = [*(message for pair in pairs for message in pair.messages if message.lost), *awaited]
    duplicated = [message for pair in pairs for message in pair.messages if len(message.arrivals) > 1]
    missing = sum(pair.gaps for pair in pairs) + len(awaited)
    if not (missing or duplicated):
        return
    affected_pairs = {(message.sender, message.recipient) for message in (*lost, *duplicated)}
    pairs = [pair for pair in pairs if pair.gaps or (pair.sender, pair.recipient) in affected_pairs]
    routes = [f"{pair.sender} to {pair.recipient}" for pair in pairs]
    total = sum(len(pair.messages) for pair in pairs) + missing - len(lost)
    facts = [
        f"{missing:,} never arrived" * bool(missing),
        f"{len(duplicated):,} arrived more than once" * bool(duplicated),
    ]
    outcome = " and ".join(filter(None, facts))
    summary = f"Of {format_count(total, 'message')} from {join_names(routes)}, {outcome}."
    if awaited:
        summary += f" {join_names(message.recipient for message in awaited)} was left waiting."
    evidence = [_describe_delivery(message, team) for message in [*lost, *duplicated][:_MAX_EVIDENCE_ITEMS]]
    late = sum(pair.reordered for pair in pairs)
    if late:
        evidence.append(Evidence(f"{format_count(late, 'message')} arrived out of order"))
    has_failed = bool(awaited) or context.run.status not in ("finished", "running", "waiting")
    yield Finding(
        "message_loss",
        summary,
        team.get_message_seqs([*lost, *duplicated]),
        list(_generate_fixes(bool(missing), bool(duplicated))),
        evidence,
        rank=Rank.CAUSE if has_failed and missing else Rank.SECONDARY,
        weight=3.0 if awaited else 0.3,
        subject=",".join(sorted(routes)),
    )


def _is_awaited(pair: Pair, context: DiagnosisContext, team: TeamAnalysis) -> bool:
    """Return whether the recipient of `pair` was last blocked waiting for a message of `pair`."""
    halt = context.find_last_halt("deadlock")
    waits: list[events.WaitDetails] = [
        *map(get_wait_details, team.last_waits),
        *(halt.details.get("waits", ()) if halt else ()),
    ]
    waits += [get_wait_details(wait) for cycle in team.cycles for wait in cycle.waits]
    return any(
        wait.get("name") == pair.recipient
        if wait.get("on") == "message"
        else wait.get("on") == "agent" and wait.get("agent") == pair.recipient and pair.sender in wait["for"]
        for wait in waits
    )


def _is_overdue(message: Message, context: DiagnosisContext) -> bool:
    halt = context.find_last_halt("deadlock")
    if halt:
        return message.first.time < halt.time  # later messages had no live reader
    end_time = context.run.end.time if context.run.end else context.now
    return end_time - message.first.time > _MAX_TRANSIT_SECONDS * 1e9


def _describe_delivery(message: Message, team: TeamAnalysis) -> Evidence:
    outcome = f"arrived {format_times(len(message.arrivals))}" if message.arrivals else "never arrived"
    text = f"Message {message.number} from {message.sender} to {message.recipient} {outcome}"
    return Evidence(text, message.first.input, next(iter(team.get_message_seqs([message])), 0))


def _generate_fixes(has_losses: bool, has_duplicates: bool) -> Iterator[str]:
    if has_losses:
        yield "Wait for an answer with a `timeout=`, and send the message again if none comes."
        yield "Use a transport that acknowledges delivery, and acknowledge only after `team.receive`."
        yield "If several machines read one queue, the missing numbers may have arrived on another of them."
    if has_duplicates:
        yield "Drop duplicates: `if team.receive(envelope).duplicate: continue`."
