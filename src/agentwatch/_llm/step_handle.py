"""The public view of a `with` LLM step."""

from collections.abc import Iterable
from typing import Any, SupportsFloat

from agentwatch._core.step_handle import StepHandle
from agentwatch._llm.state import LlmStepState
from agentwatch._llm_formats.content import parse_tool_call
from agentwatch._llm_formats.wire_format import ParsedResponse
from agentwatch._records import Usage
from agentwatch._util import validation


class LlmStepHandle(StepHandle):
    """The target of `with watch_llm(...) as step`, for a response or usage that agentwatch cannot parse."""

    _step: LlmStepState

    def output(self, value: Any, failed: bool = False, *, tool_calls: Iterable[Any] | None = None) -> None:
        """Record the model's response.

        Args:
            value: The response or its text, which is hashed and previewed when the block exits.
            failed: Whether the response is an error.
            tool_calls: The tool calls that the model requested. Each is a name, a (name, arguments) pair,
                or a client's tool call.
        """
        super().output(value, failed)
        if tool_calls is not None:
            self._step.outermost_step.tool_calls = [parse_tool_call(call) for call in tool_calls]

    def usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        usd: SupportsFloat | None = None,
    ) -> None:
        """Record the usage of the call.

        Args:
            input_tokens: The prompt's token count. None counts as 0, since providers omit some counts.
            output_tokens: The response's token count. None counts as 0.
            usd: The cost in US dollars. If None, the tokens are priced by the step's model.

        Raises:
            TypeError: If a count is not an integer, or `usd` is not a number.
            ValueError: If a value is negative.
        """
        tokens = Usage(
            validation.validate_int("input_tokens", input_tokens or 0),
            validation.validate_int("output_tokens", output_tokens or 0),
        )
        self._step.llm_call.reported_usage = ParsedResponse(
            usage=tokens if tokens.tokens else None,
            usd=None if usd is None else validation.validate_number("usd", usd),
        )
