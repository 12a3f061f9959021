"""Builds the rows of the sequence diagram: one per message, in send order."""

from collections.abc import Collection

from msgspec import Struct

from agentwatch._diagnosis.traffic import Message, Traffic
from agentwatch._formatting import format_duration
from agentwatch._util.terminal_escaping import escape_terminal_text

MAX_MESSAGES = 50_000


class MessageRow(Struct, omit_defaults=True, gc=False):
    sender: int  # index in `Traffic.agents`
    recipient: int
    time_text: str
    text: str = ""
    seq: int = 0  # its step, if the timeline has it
    delivery_status: str = ""
    transit: str = ""


def build_rows(
    traffic: Traffic, start_time: int, included_steps: Collection[tuple[str, int]]
) -> list[MessageRow]:
    """Return a row for each of the last `MAX_MESSAGES` messages in `traffic`.

    `included_steps` contains the run ID and sequence ID of each step in the timeline.
    """
    agent_indexes = {name: index for index, name in enumerate(traffic.agents)}
    rows = []
    for message in traffic.messages[-MAX_MESSAGES:]:
        first = message.first
        offset = (first.time - start_time) / 1e9  # a related run may have started earlier
        steps = (step.seq for step in (first, *message.arrivals) if (step.run, step.seq) in included_steps)
        rows.append(
            MessageRow(
                agent_indexes[message.sender],
                agent_indexes[message.recipient],
                "-" * (offset < 0) + format_duration(abs(offset)),
                escape_terminal_text(first.input, lines=True),
                next(steps, 0),
                _get_delivery_status(message),
                "" if message.transit is None else format_duration(message.transit),
            )
        )
    return rows


def _get_delivery_status(message: Message) -> str:
    if message.lost or message.unread:
        return "lost" if message.lost else "unread"
    return "duplicated" if len(message.arrivals) > 1 else "late" if message.late else ""
