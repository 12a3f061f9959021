"""Reports text that was billed repeatedly as input. Normal growth of a chat history is not reported."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import describe_step, format_steps, get_display_name
from agentwatch._formatting import format_cost
from agentwatch._records import Usage
from agentwatch._stored_runs import StoredStep

_MIN_CALL_COUNT = 3
_LARGE_RESULT = 8_000  # bytes
_BYTES_PER_TOKEN = 4
_LARGE_PROMPT = 20_000  # tokens that were not read from a cache
_MIN_INPUT_OUTPUT_RATIO = 100

type _StepUsage = tuple[StoredStep, Usage]


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    calls = [(step, call.usage) for step, call in context.model_calls if call.usage]
    finding = _check_repeated_results(context, calls) or _check_uncached_block(context, calls)
    if finding:
        finding.rank = Rank.CAUSE if context.exhausted_unit in ("usd", "tokens") else Rank.SECONDARY
        finding.weight = 2
        yield finding


def _check_repeated_results(context: DiagnosisContext, calls: list[_StepUsage]) -> Finding | None:
    steps_by_result: dict[tuple[str, str], list[StoredStep]] = defaultdict(list)
    for step in context.run.steps:
        # A repeated failure is informative each time, and a partial hash does not prove equality.
        is_large = (
            step.start.kind == "tool" and step.status == "ok" and _get_output_size(step) >= _LARGE_RESULT
        )
        if is_large and step.end and not step.end.output_hash.startswith("partial:"):
            steps_by_result[step.start.run, step.end.output_hash].append(step)
    repeats = max(
        (steps for steps in steps_by_result.values() if len(steps) >= _MIN_CALL_COUNT),
        key=_count_redundant_bytes,
        default=None,
    )
    if repeats is None or not context.model_calls:
        return None
    largest = max((usage.input_tokens for _, usage in calls), default=0)
    redundant_tokens = _count_redundant_bytes(repeats) / _BYTES_PER_TOKEN
    # The repeats are absent from the prompts, or negligible.
    if calls and not redundant_tokens / 2 <= largest <= redundant_tokens * 3:
        return None
    name = repeats[0].start.name
    seqs = [step.seq for step in repeats]
    return Finding(
        "context_bloat",
        f"{name} returned the same {_get_output_size(repeats[0]):,} bytes {len(repeats):,} times "
        f"({format_steps(seqs)}).",
        seqs,
        [
            f'When {name} would return what the model already has, return "unchanged" instead.',
            f"Let {name} return a part: a range of lines, a page, or the matches of a search.",
            "Drop older copies of a result from the history.",
        ],
        [*describe_step(repeats[-1]), *_describe_total_usage(calls)],
        subject=name,
    )


def _get_output_size(step: StoredStep) -> int:
    return step.end.output_size if step.end else 0


def _count_redundant_bytes(repeats: list[StoredStep]) -> int:
    return _get_output_size(repeats[0]) * (len(repeats) - 1)


def _check_uncached_block(context: DiagnosisContext, calls: list[_StepUsage]) -> Finding | None:
    """Return a finding for one large block that was added at once and then billed uncached on every call."""
    conversations: dict[tuple[str, int, str], list[_StepUsage]] = defaultdict(list)
    for step, usage in calls:
        conversations[step.start.run, step.start.parent, get_display_name(step)].append((step, usage))
    chat = max(
        conversations.values(),
        key=lambda conversation: sum(usage.input_tokens for _, usage in conversation),
        default=[],
    )
    sizes = [usage.input_tokens for _, usage in chat]
    deltas = [after - before for before, after in pairwise([0, *sizes])]
    # These are independent prompts, not one conversation.
    if len(chat) < _MIN_CALL_COUNT or sum(delta < 0 for delta in deltas) > len(deltas) / 5:
        return None
    block_tokens = max(deltas)
    index = deltas.index(block_tokens)
    affected = chat[index:]
    total = sum((usage for _, usage in affected), Usage())
    uncached_tokens = total.input_tokens - total.cache_read_tokens
    if (
        len(affected) < _MIN_CALL_COUNT
        or uncached_tokens < max(_LARGE_PROMPT * len(affected), _MIN_INPUT_OUTPUT_RATIO * total.output_tokens)
        or block_tokens * len(affected) < sum(sizes) / 2
    ):
        return None
    first = chat[index][0]
    seqs = [step.seq for step, _ in affected]
    between = context.get_steps(range(chat[index - 1][0].seq + 1, first.seq)) if index else []
    source = max((step for step in between if step.start.kind == "tool"), key=_get_output_size, default=None)
    growth_text = (
        f"The prompt grew by {block_tokens:,} tokens"
        if index
        else f"The first prompt already had {block_tokens:,} tokens"
    )
    evidence = [Evidence(growth_text, seq=first.seq), *_describe_total_usage(calls)]
    trim_fix = "Shorten the fixed part of the prompt: instructions, documents and tool definitions."
    if source:
        name = source.start.name
        evidence.insert(0, Evidence(f"{name} returned {_get_output_size(source):,} bytes", seq=source.seq))
        trim_fix = (
            f"Cut what {name} returns to the part that is needed, "
            "or summarise it before it is added to the history."
        )
    return Finding(
        "context_bloat",
        f"Input is far above output: {len(affected):,} calls to {get_display_name(first)} "
        f"({format_steps(seqs)}) read {total.input_tokens:,} tokens to write {total.output_tokens:,}.",
        seqs,
        [trim_fix, "Keep the start of the prompt the same from call to call, and turn on prompt caching."],
        evidence,
        subject=source.start.name if source else get_display_name(first),
    )


def _describe_total_usage(calls: list[_StepUsage]) -> Iterator[Evidence]:
    if calls:
        total = sum((usage for _, usage in calls), Usage())
        yield Evidence(
            f"In all: {total.input_tokens:,} tokens in ({total.cache_read_tokens:,} from a cache), "
            f"{total.output_tokens:,} out, {format_cost(total)}"
        )
