"""Serializes a reply for each API: as a response body, as stream events, or as an error body."""

import json
import re


def build_error_body(api, reply):
    errors_by_status = {
        401: ("authentication_error", "Incorrect API key provided."),
        403: ("permission_error", "You may not use this model."),
        404: ("not_found_error", "The model does not exist."),
        429: ("rate_limit_error", "Rate limit reached for requests."),
        529: ("overloaded_error", "Overloaded"),
    }
    server_error = ("api_error", "The server had an error.")
    kind, message = errors_by_status.get(
        reply.status, server_error if reply.status >= 500 else ("invalid_request_error", "No.")
    )
    error = {"type": reply.code or kind, "message": reply.text or message}
    if api == "messages":
        return {"type": "error", "error": error}
    return {"error": {**error, "param": None, "code": reply.code}}


def split_words(text):
    return re.findall(r"\s*\S+|\s+", text)


def _split_in_half(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _list_tool_calls(request, reply):
    """Return the ID, name and JSON arguments of each tool call in `reply`."""
    return [
        (f"call_{request.number}_{index}", name, value if isinstance(value, str) else json.dumps(value))
        for index, (name, value) in enumerate(reply.tool_calls)
    ]


def _build_openai_usage(reply, input_prefix, output_prefix):
    return {
        f"{input_prefix}_tokens": reply.input_tokens,
        f"{output_prefix}_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        f"{input_prefix}_tokens_details": {
            "cached_tokens": reply.cached_tokens,
            "cache_write_tokens": reply.cache_write_tokens,
        },
        f"{output_prefix}_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }


# Chat completions


def _build_chat_completion(request, reply):
    message = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
    if reply.tool_calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in _list_tool_calls(request, reply)
        ]
    reason = reply.finish_reason or ("tool_calls" if reply.tool_calls else "stop")
    return {
        "id": f"chatcmpl-{request.number}",
        "object": "chat.completion",
        "created": 1_700_000_000,
        "model": reply.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": _build_openai_usage(reply, "prompt", "completion") if reply.usage else None,
    }


def _generate_chat_events(request, reply):
    response = _build_chat_completion(request, reply)
    base = {**response, "object": "chat.completion.chunk", "usage": None}

    def build_chunk(reason=None, **delta):
        return {**base, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    yield build_chunk(role="assistant", content="")
    for word in split_words(reply.text):
        yield build_chunk(content=word)
    for index, (call_id, name, arguments) in enumerate(_list_tool_calls(request, reply)):
        function = {"name": name, "arguments": ""}
        yield build_chunk(
            tool_calls=[{"index": index, "id": call_id, "type": "function", "function": function}]
        )
        for part in _split_in_half(arguments):
            yield build_chunk(tool_calls=[{"index": index, "function": {"arguments": part}}])
    yield build_chunk(response["choices"][0]["finish_reason"])
    if reply.usage and (request.body.get("stream_options") or {}).get("include_usage"):
        yield {**base, "choices": [], "usage": response["usage"]}
    yield "[DONE]"


# Responses


def _build_response(request, reply):
    output = []
    if reply.text or not reply.tool_calls:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        output.append(
            {"type": "message", "id": f"msg_{request.number}", "role": "assistant", "content": [part]}
        )
    output += [
        {"type": "function_call", "id": f"fc_{call}", "call_id": call, "name": name, "arguments": arguments}
        for call, name, arguments in _list_tool_calls(request, reply)
    ]
    return {
        "id": f"resp_{request.number}",
        "object": "response",
        "created_at": 1_700_000_000,
        "model": reply.model,
        "status": "incomplete" if reply.finish_reason else "completed",
        "incomplete_details": {"reason": reply.finish_reason} if reply.finish_reason else None,
        "error": None,
        "output": [{**item, "status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _build_openai_usage(reply, "input", "output") if reply.usage else None,
    }


def _generate_response_events(request, reply):
    for number, (name, fields) in enumerate(_generate_response_event_fields(_build_response(request, reply))):
        yield {"type": f"response.{name}", "sequence_number": number, **fields}


def _generate_response_event_fields(response):
    initial_response = {**response, "status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": initial_response}
    yield "in_progress", {"response": initial_response}
    for index, item in enumerate(response["output"]):
        location = {"output_index": index, "item_id": item["id"]}
        empty = {"content": []} if item["type"] == "message" else {"arguments": ""}
        yield "output_item.added", {"output_index": index, "item": {**item, **empty, "status": "in_progress"}}
        if item["type"] == "message":
            part = item["content"][0]
            location = {**location, "content_index": 0}
            yield "content_part.added", {**location, "part": {**part, "text": ""}}
            for word in split_words(part["text"]):
                yield "output_text.delta", {**location, "delta": word, "logprobs": []}
            yield "output_text.done", {**location, "text": part["text"], "logprobs": []}
            yield "content_part.done", {**location, "part": part}
        else:
            for part in _split_in_half(item["arguments"]):
                yield "function_call_arguments.delta", {**location, "delta": part}
            yield (
                "function_call_arguments.done",
                {**location, "name": item["name"], "arguments": item["arguments"]},
            )
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


# Messages


def _build_message(request, reply):
    content = [{"type": "text", "text": reply.text}] if reply.text else []
    content += [
        {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
        for call_id, name, arguments in _list_tool_calls(request, reply)
    ]
    usage = {
        "input_tokens": reply.input_tokens - reply.cached_tokens - reply.cache_write_tokens,
        "output_tokens": reply.output_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": reply.cache_write_tokens,
    }
    return {
        "id": f"msg_{request.number}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": content,
        "stop_reason": reply.finish_reason or ("tool_use" if reply.tool_calls else "end_turn"),
        "stop_sequence": None,
        "usage": usage if reply.usage else None,
    }


def _generate_message_events(request, reply):
    response = _build_message(request, reply)
    usage = response["usage"]
    initial_response = {
        **response,
        "content": [],
        "stop_reason": None,
        "usage": usage and {**usage, "output_tokens": 1},
    }
    yield {"type": "message_start", "message": initial_response}
    for index, block in enumerate(response["content"]):
        if block["type"] == "text":
            empty = {"text": ""}
            deltas = [{"type": "text_delta", "text": word} for word in split_words(block["text"])]
        else:
            parts = _split_in_half(json.dumps(block["input"]))
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": response["stop_reason"], "stop_sequence": None},
        "usage": usage and {"output_tokens": usage["output_tokens"]},
    }
    yield {"type": "message_stop"}


FORMATS = {
    "chat": (_build_chat_completion, _generate_chat_events),
    "responses": (_build_response, _generate_response_events),
    "messages": (_build_message, _generate_message_events),
}
