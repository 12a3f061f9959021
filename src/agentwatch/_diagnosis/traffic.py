"""Reconstructs the messages between agents, with statistics for each sender and recipient."""

import sys
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from agentwatch import _events as events
from agentwatch._records import StepStart
from agentwatch._stored_runs import StoredRun


@dataclass(slots=True, eq=False)
class Message:
    sender: str
    recipient: str
    sent: StepStart | None = None  # None if the sender's records are unavailable
    arrivals: list[StepStart] = field(default_factory=list)  # oldest first; empty for a `watch_message`
    stream: str = ""  # empty for a `watch_message`
    number: int = 0
    late: bool = False  # a message with a higher number arrived first
    lost: bool = False  # a message with a higher number arrived, and this one did not
    unread: bool = False  # neither this message nor a later one has arrived

    @property
    def first(self) -> StepStart:
        return self.sent or self.arrivals[0]

    @property
    def details(self) -> events.StepStartDetails:
        return events.get_step_start_details(self.first)

    @property
    def transit(self) -> float | None:
        """The seconds from sending to the first arrival, or None if either is unknown."""
        return max(self.arrivals[0].time - self.sent.time, 0) / 1e9 if self.sent and self.arrivals else None


@dataclass(slots=True)
class Pair:
    """The messages from one sender to one recipient."""

    sender: str
    recipient: str
    messages: list[Message] = field(default_factory=list)
    gaps: int = 0  # lost messages, including those known only from a sequence gap
    round_trips: list[float] = field(default_factory=list)  # seconds from a message to its reply
    per_second: float = 0.0  # message rate over the active time of the runs

    @property
    def duplicates(self) -> int:
        return sum(len(message.arrivals[1:]) for message in self.messages)

    @property
    def reordered(self) -> int:
        return sum(message.late for message in self.messages)

    @property
    def unread(self) -> int:
        return sum(message.unread for message in self.messages)


@dataclass(slots=True)
class Traffic:
    agents: list[str]  # in order of first appearance
    messages: list[Message]  # oldest first
    pairs: list[Pair]  # by descending message count


def build_traffic(run: StoredRun, related: Iterable[StoredRun] = ()) -> Traffic:
    """Return the messages recorded in `run` and the `related` runs."""
    runs = [run, *related]
    steps = {(step.start.run, step.seq): step.start for root in runs for step in root.steps}
    messages = _collect_messages(
        sorted((start for start in steps.values() if start.kind == "message"), key=lambda start: start.time)
    )
    pairs: dict[tuple[str, str], Pair] = {}
    streams: defaultdict[str, list[Message]] = defaultdict(list)
    for message in messages:
        key = message.sender, message.recipient
        (pairs.get(key) or pairs.setdefault(key, Pair(*key))).messages.append(message)
        if message.stream:
            streams[message.stream].append(message)
    processes = {
        descendant.id: (descendant.start.host, descendant.start.pid)
        for root in runs
        for descendant in root.walk()
    }
    for stream in streams.values():
        readers = {processes.get(step.run) for message in stream for step in message.arrivals}
        pairs[stream[0].sender, stream[0].recipient].gaps += _classify_deliveries(stream, len(readers) > 1)
    _measure_round_trips(messages, pairs)
    seconds = (max(root.last_time for root in runs) - min(root.start.time for root in runs)) / 1e9
    for pair in pairs.values():
        pair.per_second = len(pair.messages) / seconds if seconds > 0 else 0.0
    agents = list(dict.fromkeys(name for key in pairs for name in key))
    return Traffic(agents, messages, sorted(pairs.values(), key=lambda pair: -len(pair.messages)))


def _collect_messages(steps: list[StepStart]) -> list[Message]:
    messages: dict[tuple[str, int], Message] = {}
    for step in steps:
        details = events.get_step_start_details(step)
        stream = details.get("stream", "")
        number = details.get("number", 0)
        key = (stream, number) if stream else (step.run, -step.seq)
        message = messages.get(key)
        if message is None:
            sender = details.get("sender", "")
            recipient = details.get("recipient", "")
            message = messages[key] = Message(sender, recipient, stream=stream, number=number)
        if details.get("received"):
            message.arrivals.append(step)
        else:
            message.sent = step
    return list(messages.values())


def _classify_deliveries(stream: list[Message], has_multiple_readers: bool) -> int:
    """Set `late`, `lost` and `unread` on the messages of `stream`, and return the number lost."""
    arrived = sorted(
        (message for message in stream if message.arrivals), key=lambda message: message.arrivals[0].time
    )
    highest = 0
    for message in arrived:
        message.late = message.number < highest
        highest = max(highest, message.number)
    # Messages before the first known one may have gone to a reader whose records are unavailable.
    lowest = min((message.number for message in (arrived if has_multiple_readers else stream)), default=1)
    gaps = _find_sequence_gaps(sorted(arrived, key=lambda message: message.number), lowest)
    for message in stream:
        index = bisect_right(gaps, message.number, key=lambda gap: gap.start)
        message.lost = index > 0 and message.number in gaps[index - 1]
        message.unread = message.number > highest
    return sum(map(len, gaps))


def _find_sequence_gaps(arrived: list[Message], lowest: int) -> list[range]:
    """Return the ranges of sequence numbers that a reader reported as skipped and that never arrived.

    An unreported gap in `arrived` is not a loss, since only the record of the arrival may be missing.
    """
    gaps = []
    skipped_from = sys.maxsize
    for index in reversed(range(len(arrived))):
        number = arrived[index].number
        details = events.get_step_start_details(arrived[index].arrivals[0])
        skipped_from = min(skipped_from, number - details.get("skipped", 0))
        gaps.append(range(max(skipped_from, arrived[index - 1].number + 1 if index else lowest), number))
    return [gap for gap in reversed(gaps) if gap]


def _measure_round_trips(messages: list[Message], pairs: dict[tuple[str, str], Pair]) -> None:
    """Append round-trip times to `pairs`.

    A message is the reply to the oldest unanswered message that its sender received from its recipient.
    """
    unanswered: defaultdict[tuple[str, str], deque[Message]] = defaultdict(deque)
    for message in messages:
        if message.stream and not message.arrivals:
            continue
        reverse_key = message.recipient, message.sender
        requests = unanswered[reverse_key]
        if requests and _get_arrival_time(requests[0]) <= message.first.time:
            pairs[reverse_key].round_trips.append(
                max(_get_arrival_time(message) - requests.popleft().first.time, 0) / 1e9
            )
        elif message.sent and message.sender != message.recipient:
            unanswered[message.sender, message.recipient].append(message)


def _get_arrival_time(message: Message) -> int:
    return (message.arrivals[0] if message.arrivals else message.first).time
