"""Reports an agent that consumed messages more slowly than they arrived."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from statistics import median

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._diagnosis.finding_text import join_names
from agentwatch._diagnosis.team_analysis import TeamAnalysis
from agentwatch._diagnosis.traffic import Message
from agentwatch._diagnosis.wait_cycles import get_wait_details
from agentwatch._formatting import format_count, format_duration

_MIN_BACKLOG_DEPTH = 50  # messages; the capacity of the mailbox applies if it is lower


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    team = TeamAnalysis.get_or_create(context)
    by_reader: defaultdict[str, list[Message]] = defaultdict(list)
    for message in team.traffic.messages:
        if message.stream and message.sent:
            by_reader[message.recipient].append(message)
    deadlocked = context.find_last_halt("deadlock") is not None or team.cycles
    for reader, messages in () if deadlocked else by_reader.items():
        if not team.get_message_seqs(messages):
            continue
        finding = _check_reader(reader, messages, team, context.run.status == "finished")
        if finding:
            yield finding


def _check_reader(
    reader: str, messages: list[Message], team: TeamAnalysis, is_finished: bool
) -> Finding | None:
    capacity = max(message.details.get("capacity", 0) for message in messages)
    delays = [message.transit for message in messages if message.transit is not None]
    if not (capacity or delays):
        return None  # the reader's records are unavailable
    depth = (
        max(message.details.get("depth", 0) for message in messages)
        if capacity
        else _compute_peak_in_flight(messages)
    )
    if depth < min(capacity or _MIN_BACKLOG_DEPTH, _MIN_BACKLOG_DEPTH):
        return None
    delayed_sends = [message for message in messages if message.details.get("waited")]
    open_sends = [
        wait
        for wait in team.last_waits
        if get_wait_details(wait)["on"] == "room" and get_wait_details(wait)["name"] == reader
    ]
    blocked = sum(message.details["waited"] for message in delayed_sends) + sum(
        map(team.get_wait_seconds, open_sends)
    )
    unread = sum(message.unread for message in messages)
    if capacity and is_finished and not (delayed_sends or unread) and depth < capacity:
        return None  # a batch that fit in the mailbox and was fully consumed
    if not (
        team.is_significant_wait(blocked)
        or team.is_significant_wait(median(delays or [0]))
        or unread >= _MIN_BACKLOG_DEPTH
    ):
        return None
    evidence = [Evidence(f"{reader} read {len(delays):,} of {format_count(len(messages), 'message')}")]
    if delays:
        evidence.append(Evidence(f"A message stayed unread for {format_duration(median(delays))} (median)"))
    senders = join_names(message.sender for message in messages)
    return Finding(
        "backlog",
        f"The backlog of {reader} grew to {depth:,}{f' of the {capacity:,} that fit' * bool(capacity)}."
        + f" Senders waited {format_duration(blocked)} for capacity." * bool(blocked)
        + f" {unread:,} are unread." * bool(unread),
        team.get_message_seqs(delayed_sends or messages),
        [
            f"Make {reader} faster, or have several workers read its messages.",
            f"Have {senders} send less: batch small messages, or drop stale ones with `put(..., timeout=0)`.",
            "A larger `maxsize` helps only with bursts. If the reader is always slower, it fills again.",
        ],
        evidence,
        rank=team.rank,
        weight=0.6,
        subject=reader,
    )


def _compute_peak_in_flight(messages: list[Message]) -> int:
    changes = [(message.first.time, 1) for message in messages if message.arrivals or message.unread]
    changes += [(message.arrivals[0].time, -1) for message in messages if message.arrivals]
    return max(accumulate(change for _, change in sorted(changes)))
