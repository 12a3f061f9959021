"""Validates a message history as the providers do."""

from tests.support.model_server.script import get_content_blocks


def find_validation_error(request):
    """Return the reason why the provider would reject `request`, or None."""
    is_continuation = request.body.get("previous_response_id") or request.body.get("conversation")
    is_continuation = is_continuation or (request.body.get("thread") or {}).get("previous_message_id")
    if not request.messages and not is_continuation:
        return "The history is empty."
    if request.body.get("stream_options") and not request.stream:
        return "stream_options is only allowed when stream is true."
    roles = {"user", "assistant"}
    roles |= {"chat": {"system", "developer", "tool"}, "responses": {"system", "developer", None}}.get(
        request.api, set()
    )
    pending_ids = []
    for index, message in enumerate(request.messages):
        if message.get("role") not in roles:
            return f"Message {index} has the role {message.get('role')!r}, which this API does not accept."
        call_ids, result_ids = _get_call_and_result_ids(request.api, message)
        if request.api != "responses" and not call_ids and message.get("content") is None:
            return f"Message {index} has no content."
        for call_id in result_ids:
            if call_id in pending_ids:
                pending_ids.remove(call_id)
            elif not is_continuation:
                return f"Message {index} has a result for {call_id}, which is not a pending tool call."
        # Results follow one per message (chat), all in the next message (messages), or later (responses).
        if pending_ids and (request.api == "messages" or (request.api == "chat" and not result_ids)):
            break
        pending_ids += call_ids
    return f"The tool calls {pending_ids} are not followed by their results." if pending_ids else None


def _get_call_and_result_ids(api, message):
    if api == "chat":
        result_ids = [message.get("tool_call_id")] if message["role"] == "tool" else []
        return [call["id"] for call in message.get("tool_calls") or []], result_ids
    if api == "responses":
        kind = message.get("type")
        ids = [message.get("call_id")]
        return ids if kind == "function_call" else [], ids if kind == "function_call_output" else []
    blocks = get_content_blocks(message)
    # Results count only at the start of their message.
    result_count = next(
        (index for index, block in enumerate(blocks) if block.get("type") != "tool_result"), len(blocks)
    )
    call_ids = [block["id"] for block in blocks if block.get("type") == "tool_use"]
    return call_ids, [block["tool_use_id"] for block in blocks[:result_count]]
