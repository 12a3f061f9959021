"""LangChain's `AIMessage` and `AIMessageChunk`."""

from typing import Any

from agentwatch._llm_formats import content
from agentwatch._llm_formats.fields import get_count, get_field, get_list, get_string
from agentwatch._llm_formats.wire_format import ParsedResponse, StreamState, WireFormat
from agentwatch._records import Usage


class LangChainFormat(WireFormat):
    def read_response(self, response: Any, parsed: ParsedResponse) -> bool:
        metadata = get_field(response, "response_metadata")
        if metadata is None:
            return False
        content.read_content_blocks(get_field(response, "content"), parsed)
        calls = get_list(response, "tool_calls") + get_list(response, "invalid_tool_calls")
        parsed.tool_calls = [(get_string(call, "name"), get_field(call, "args")) for call in calls]
        parsed.model = get_string(metadata, "model_name") or get_string(metadata, "model")
        parsed.provider = get_string(metadata, "model_provider")
        parsed.finish_reason = get_string(metadata, "finish_reason") or get_string(metadata, "stop_reason")
        parsed.service_tier = get_string(metadata, "service_tier")
        return True

    def parse_usage(self, usage: Any, parsed: ParsedResponse) -> Usage | None:
        if get_field(usage, "input_tokens") is None or not get_field(usage, "total_tokens"):
            return None
        input_details = get_field(usage, "input_token_details")
        return Usage(
            get_count(usage, "input_tokens"),
            get_count(usage, "output_tokens"),
            cache_read_tokens=get_count(input_details, "cache_read"),
            cache_write_tokens=get_count(input_details, "cache_creation"),
            reasoning_tokens=get_count(get_field(usage, "output_token_details"), "reasoning"),
        )

    def read_chunk(self, chunk: Any, stream: StreamState) -> bool:
        if get_field(chunk, "response_metadata") is None:
            return False
        parsed = stream.parse_response(chunk)
        if parsed.usage is not None and stream.response.usage:  # a chunk counts only its own tokens
            parsed.usage = stream.response.usage + parsed.usage
        fragments = get_list(chunk, "tool_call_chunks")
        if fragments:
            parsed.tool_calls = []
        for fragment in fragments:
            stream.add_tool_call_fragment(
                get_field(fragment, "index"), fragment, get_string(fragment, "args")
            )
        stream.merge_response(parsed)
        return True
