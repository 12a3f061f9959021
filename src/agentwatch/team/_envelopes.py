"""Records messages that travel over the application's own transport."""

import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from agentwatch import _events as events
from agentwatch._core.names import sanitize_name
from agentwatch._payloads import Payload, build_excerpt
from agentwatch._runtime import trace_context
from agentwatch._util import validation
from agentwatch.team._deadlock.wait import get_current_agent
from agentwatch.team._message_steps import MessageReceiveStep, MessageSendStep
from agentwatch.team._options import validate_name

type Envelope = dict[str, Any]
"""The flat, JSON-serializable metadata of a message, as `send` returns it.

Its keys are `sender`, `recipient`, `stream`, `seq`, `hash`, `sent`, `traceparent` and `tracestate`.
"""

_Name = Annotated[str, Meta(min_length=1, max_length=1000)]


class _EnvelopeFields(msgspec.Struct, gc=False):
    sender: _Name
    recipient: _Name
    stream: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    seq: Annotated[int, Meta(ge=1, le=2**53)]
    hash: Annotated[str, Meta(pattern=r"^(partial:)?[0-9a-f]{32}\Z")]
    sent: Annotated[float, Meta(ge=0, le=1e11)]
    traceparent: Annotated[str, Meta(pattern=r"^(00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2})?\Z")] = ""
    tracestate: Annotated[str, Meta(max_length=1000)] = ""


class EnvelopeError(ValueError):
    """The argument of `receive` is not a valid envelope. The message names the invalid field or type."""


class Receipt(NamedTuple):
    """The result of `receive`.

    Attributes:
        sender: The name of the sending agent.
        recipient: The name of the receiving agent.
        seq: The sequence number, from 1 for each sender, recipient and top-level run of the sender.
        duplicate: Whether this process has already received the message.
        late: Whether a message with a higher `seq` arrived first.
        skipped: The number of directly preceding messages that have not arrived in this process.
        seconds: The time since the send, by the wall clocks of the two machines.
    """

    sender: str
    recipient: str
    seq: int
    duplicate: bool
    late: bool
    skipped: int
    seconds: float


def send(
    recipient: str,
    content: Any,
    *,
    sender: str | None = None,
    via: Callable[[Envelope], object] | None = None,
) -> Envelope:
    """Record a message that the application sends over its own transport.

    Args:
        recipient: The name of the receiving agent.
        content: The message body. The envelope contains only its hash.
        sender: The name of the sending agent. The default is the current run, task or thread.
        via: A function that is called with a copy of the envelope. Fault injection can drop, repeat or
            reorder these calls.

    Returns:
        The envelope to transmit together with `content`.

    Raises:
        TypeError, ValueError: `recipient`, `sender` or `via` is invalid.
        Halted: A guard refused the message.
    """
    recipient = validate_name("recipient", recipient)
    sender = get_current_agent() if sender is None else validate_name("sender", sender)
    validation.validate_callable("via", via)
    step = MessageSendStep(content, {"sender": sender, "recipient": recipient})
    step.record_message()
    envelope: Envelope = {
        "sender": sender,
        "recipient": recipient,
        "stream": step.message_details["stream"],
        "seq": step.message_details["number"],
        "hash": step.get_payload(content).hash,
        "sent": time.time(),
    }
    if step.start_record is not None and step.start_record.span:
        run_start = step.run.start_record
        trace_flags = "01" if run_start.sampled else "00"
        envelope["traceparent"] = f"00-{run_start.trace}-{step.start_record.span:016x}-{trace_flags}"
        envelope["tracestate"] = trace_context.format_trace_state(run_start.run)
    if via is not None:
        step.deliver_message(lambda: via(dict(envelope)))
    return envelope


def receive(envelope: Mapping[str, Any]) -> Receipt:
    """Record the arrival of a message.

    Args:
        envelope: The result of `send`. Unknown keys are ignored, and numbers may be strings.

    Returns:
        A receipt that states whether the message is a duplicate, is late or follows a gap.

    Raises:
        EnvelopeError: `envelope` is malformed.
        Halted: A guard refused the message. It can be received again later.
    """
    fields = _parse_envelope(envelope)
    sender = sanitize_name(fields.sender)
    recipient = sanitize_name(fields.recipient)
    details: events.MessageDetails = {
        "sender": sender,
        "recipient": recipient,
        "stream": fields.stream,
        "number": fields.seq,
    }
    if fields.traceparent:
        _, trace_id, span_id, _ = fields.traceparent.split("-")
        details["link"] = trace_id, int(span_id, 16)
        details["from_run"] = trace_context.parse_run_id(fields.tracestate)
    step = MessageReceiveStep(None, details, Payload(fields.hash, fields.hash, 0, "", fields.hash.encode()))
    step.record_message()
    return Receipt(sender, recipient, fields.seq, *step.arrival, max(time.time() - fields.sent, 0.0))


def _parse_envelope(envelope: object) -> _EnvelopeFields:
    if not isinstance(envelope, Mapping):
        hint = " Decode it first, as with json.loads." if isinstance(envelope, str | bytes) else ""
        type_name = type(envelope).__name__
        raise EnvelopeError(f"envelope must be the dict that team.send returned, not a {type_name}.{hint}")
    try:
        # Not strict, since some transports convert numbers to strings.
        return msgspec.convert(envelope, _EnvelopeFields, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = build_excerpt(str(error))
        raise EnvelopeError(f"This is not an envelope from team.send: {cause}. Pass it unmodified.") from None
