"""The lifecycle of a step: admit, record the start, call, evaluate, record the end."""

import threading
from functools import partial
from typing import Any

from agentwatch._core import admission
from agentwatch._core.delays import Delay
from agentwatch._core.flows import get_flow_id
from agentwatch._core.halting import find_halt
from agentwatch._core.implicit_run import ImplicitRun
from agentwatch._core.interrupts import uninterruptible
from agentwatch._core.locking import lock
from agentwatch._core.middleware import Body, select_factories
from agentwatch._core.operation import Operation
from agentwatch._core.state import ROOT_CONTEXT, ExecutionContext, StepState, get_context
from agentwatch._core.step_handle import StepHandle
from agentwatch._core.step_options import StepOptions
from agentwatch._core.stream_accumulator import StreamAccumulator
from agentwatch._error_classification import build_failure
from agentwatch._internal_errors import report_error
from agentwatch._payloads import build_excerpt, build_payload, collect_secrets
from agentwatch._records import Failure, ModelCall, StepEnd, StepStart
from agentwatch._util.process_state import process_state
from agentwatch._util.tasks import call_soon, get_current_task
from agentwatch.errors import Halted, StepTimeout

_RECORDING_FAILED = "A step could not be recorded in full; it ran as usual."


class Step(Operation, StepState):
    """One tool call, LLM call, message or parse.

    The statements in its methods are ordered so that a KeyboardInterrupt leaves a recoverable state.
    """

    # Every attribute that a healthy step reads. CPython specializes access to at most 30 ordinary attributes.
    __slots__ = (
        "_end_record",
        "_outer_otel_context",
        "admission_context",
        "arguments",
        "callable_kind",
        "closing_guard",
        "concurrent_group",
        "context",
        "details",
        "end_time",
        "error",
        "failure",
        "fingerprint",
        "flow_id",
        "has_result",
        "ignored_fields",
        "implicit_run",
        "input",
        "is_entered",
        "is_marked_failed",
        "is_polling",
        "is_provisional",
        "kind",
        "middleware",
        "model",
        "name",
        "opens_cycle",
        "options",
        "outer_context",
        "output",
        "parent_step",
        "refunds_cycles",
        "result",
        "run",
        "run_id",
        "seq",
        "span",
        "start_record",
        "start_time",
        "status",
        "stream_accumulator",
        "task",
        "thread_id",
        "usage",
    )

    admission_context: ExecutionContext | None
    stream_accumulator: StreamAccumulator | None
    _is_usage_added = False  # to the totals of its runs
    _end_record: StepEnd | None  # set once the guards have evaluated the step

    def __init__(self, options: StepOptions, arguments: Any, details: dict[str, Any] | None = None) -> None:
        self.options = options
        self.kind = options.kind
        self.name = options.name
        self.arguments = arguments
        self.details = details
        self.is_polling = options.is_polling
        self.ignored_fields = options.ignored_fields
        self.model = options.model
        # A slot hides the default in its base class.
        self.callable_kind = "sync"
        self.context = ROOT_CONTEXT
        self.outer_context = ROOT_CONTEXT
        self.admission_context = None
        self.implicit_run = None
        self.parent_step = None
        self.closing_guard = None
        self.concurrent_group = None
        self.task = None
        self.fingerprint = None
        self.seq = 0
        self.opens_cycle = False
        self.refunds_cycles = False
        self.start_record = None
        self.span = None
        self.middleware = ()
        self.is_entered = False
        self.stream_accumulator = None
        self.result = None
        self.has_result = False
        self.is_marked_failed = False
        self.status = "open"
        self.output = None
        self.error = None
        self.failure = None
        self.usage = None
        self._end_record = None
        self.start_time = self.end_time = 0.0
        self.flow_id = 0
        self.is_provisional = False

    # Opening

    @uninterruptible
    def open(self) -> Delay | None:
        context = self.admission_context or self._resolve_context()
        run = self.run
        self.start_time = run.tree.last_record_time = process_state.clock.monotonic()
        try:
            delay = admission.admit_step(self, context, run)
            if delay is not None:
                return delay
        finally:
            if self.seq:
                run.tree.open_steps[self.seq] = self
        try:
            self._record_start(context)
        except Exception as error:
            report_error("record", _RECORDING_FAILED, error)
        self._enter_step(context)
        return None

    def _resolve_context(self) -> ExecutionContext:
        """Return the context for admission, and set the `StepInfo` attributes that depend on it."""
        context = get_context()
        if context.run is None:
            implicit_run = self.implicit_run = ImplicitRun(self.name, is_expected=self.kind == "message")
            context = implicit_run.start()
        assert context.run is not None
        run = self.run = context.run
        self.admission_context = context
        self.run_id = run.id
        if context.step is not None or context.guards.closing_guard is not None:
            self.parent_step = context.step
            self.closing_guard = context.guards.closing_guard
        self.thread_id = task_id = threading.get_ident()
        task = get_current_task()
        if task is not None:
            self.task = task
            task_id = id(task)
        self.flow_id = get_flow_id(task_id)
        group = run.tree.concurrent_group
        if group is not None and group[0] != self.flow_id:
            self.concurrent_group = group[1]
        self.prepare()
        return context

    def prepare(self) -> None:
        """Set `input` and any other attributes that the guards read for this step kind."""
        self.input = build_payload(self.arguments, self.run.runtime.stores_previews)

    def _record_start(self, context: ExecutionContext) -> None:
        run = self.run
        details = self.details
        if run.runtime.is_verbose and self.opens_cycle and (remaining := context.guards.get_remaining()):
            details = (details or {}) | {"left": remaining}
        payload = self.input
        record = self.start_record = StepStart(
            run.id,
            process_state.clock.time_ns(),
            self.seq,
            self.options.kind,
            self.name,
            run.cycle_counter.count,
            payload.hash,
            payload.preview,
            payload.size,
            context.step.seq if context.step else 0,
            0,  # the two span IDs, which a listener fills in
            0,
            self.model,
            details,
        )
        try:
            for listener in run.tree.listeners:
                listener.on_step_start(self, record)
        finally:
            if self.implicit_run is not None:
                run.write_start()
            run.runtime.emit_record(record)

    def _enter_step(self, outer: ExecutionContext) -> None:
        self.enter_context(ExecutionContext(self.run, self, outer.guards, outer.boundary, outer), self.span)
        factories = self.run.runtime.middleware[self.kind]
        if outer.guards.middleware:
            factories = select_factories((*factories, *outer.guards.middleware), self.kind)
        for factory in factories:
            middleware = factory.create(self)
            if middleware is not None:
                self.middleware += (middleware,)

    # Calling

    def wrap_body(self, body: Body) -> Body:
        for middleware in self.middleware:
            body = middleware.wrap_body(body)
        return body

    def call_body(self, body: Body) -> Any:
        for middleware in self.middleware:
            body = partial(middleware.call, body)
        return body()

    async def call_body_async(self, body: Body) -> Any:
        for middleware in self.middleware:
            body = partial(middleware.call_async, body)
        return await body()

    def fetch_next_item(self, body: Body) -> Any:
        for middleware in self.middleware:
            body = partial(middleware.fetch_item, body)
        return body()

    async def fetch_next_item_async(self, body: Body) -> Any:
        for middleware in self.middleware:
            body = partial(middleware.fetch_item_async, body)
        return await body()

    @uninterruptible
    def on_item(self, item: Any) -> None:
        self.run.tree.last_item_time = process_state.clock.monotonic()
        if self.stream_accumulator is None:
            self.stream_accumulator = StreamAccumulator()
        self.stream_accumulator.add(item)

    def get_handle(self) -> StepHandle:
        for middleware in self.middleware:
            middleware.enter_block()
        return StepHandle(self)

    def exit_block(self, error: BaseException | None) -> BaseException | None:
        """Return the exception that a middleware raises in place of `error` from a `with` step, or None."""
        replacement = None
        for middleware in self.middleware:
            replacement = middleware.exit_block(replacement or error) or replacement
        return replacement

    # Closing

    @uninterruptible
    def close(self, result: Any, error: BaseException | None) -> Any:
        replacement = None
        if self.is_entered:
            if self.callable_kind == "with":
                replacement = self.exit_block(error)
            elif self.stream_accumulator is not None:
                self.result = self.stream_accumulator.get_result(result)
                self.has_result = True
            elif error is None:
                self.result = result
                self.has_result = True
            self.exit_context()
            self.finish(replacement or error)
        if self.implicit_run is not None:
            self.implicit_run.close(None, replacement or error)
        if replacement is not None:
            raise replacement
        return result

    @uninterruptible
    def finish(self, error: BaseException | None) -> None:
        """Record the step's end with `error`, and report it to the guards, after its context has exited."""
        tree = self.run.tree
        self.end_time = tree.last_record_time = process_state.clock.monotonic()
        for middleware in self.middleware:
            middleware.on_end(error)
        try:
            self._record_end(self.build_end_record(error))
        except Exception as internal_error:
            report_error("record", _RECORDING_FAILED, internal_error)
        tree.open_steps.pop(self.seq, None)
        # A reference cycle would keep the step's payloads alive until the next garbage collection.
        self.context = self.context.outer or self.context
        if self.middleware:
            self.close_middleware()

    def close_middleware(self) -> None:
        for middleware in self.middleware:
            middleware.close()
        self.middleware = ()

    def finalize_interrupted(self, error: BaseException) -> None:
        if not self.seq or self.run.tree.open_steps.get(self.seq) is not self:
            return
        runtime = self.run.runtime
        is_open = runtime.is_open(self.run_id, self.seq)
        self.exit_block(error)
        self.close_middleware()
        if self.context is ROOT_CONTEXT and self.admission_context is not None:  # numbered, but never entered
            self.context = self.admission_context
            if not is_open:
                self._record_start(self.context)
        self.end_time = process_state.clock.monotonic()
        if self._end_record is not None:
            if is_open:
                runtime.emit_record(self._end_record)
        elif self.usage is None:
            self._record_end(self.build_end_record(error))
        else:  # its usage is counted, and must not be again
            record = Step.build_end_record(self, error)
            record.llm = ModelCall(self.model, usage=self.usage)
            self._record_end(record)
        del self.run.tree.open_steps[self.seq]

    def build_end_record(self, error: BaseException | None) -> StepEnd:
        """Return the end record, and set the step's status, output and failure to match."""
        stores_previews = self.run.runtime.stores_previews
        now = process_state.clock.time_ns()
        start = self.start_record
        if start and now < start.time:  # the clock has been set back
            now = start.time + int((self.end_time - self.start_time) * 1e9)
        secrets = collect_secrets(self.arguments, start.input) if start else ()
        if self.has_result:
            output = self.output = build_payload(self.result, stores_previews, secrets)
            record = StepEnd(self.run_id, now, self.seq, "ok", output.hash, output.preview, output.size)
        else:
            record = StepEnd(self.run_id, now, self.seq, "ok")
        if error is None or isinstance(error, GeneratorExit):  # a consumer may take only what it needs
            if self.is_marked_failed or (self.options.is_failure and self.is_result_failure()):
                if stores_previews and type(self.result) is str:  # as in a test log, the cause is often last
                    record.output = build_excerpt(self.result, secrets=secrets)
                record.status = "error"
                record.error = Failure("", "tool_error" if self.kind == "tool" else "error", record.output)
        elif (
            not isinstance(error, Exception) or isinstance(error, Halted) or self.run.runtime.is_pause(error)
        ):
            record.status = "cancelled"
            record.details = {"by": type(find_halt(error) or error).__name__}
            if (
                isinstance(error, Halted)
                and self.kind == "tool"
                and not self.context.guards.find_halted_scope()
            ):
                self.error = error  # a sub-agent's halt is no failure, but repeating the call is a loop
        else:
            record.status = "timeout" if isinstance(error, StepTimeout) else "error"
            record.error = build_failure(error, self.kind, stores_previews, secrets)
            self.error = error
        self.status = record.status
        if record.error is not None:
            self.failure = record.error
        return record

    def is_result_failure(self) -> bool:
        """Return whether the user's `failed=` predicate is true for the result."""
        if self.options.is_failure is None or not self.has_result:
            return False
        try:
            return bool(self.options.is_failure(self.result))
        except Exception as error:
            report_error("callback", f"The failed= test of {self.name} raised; the result stands.", error)
            return False

    def _record_end(self, record: StepEnd) -> None:
        run = self.run
        for middleware in self.middleware:
            middleware.amend_record(record)
        run.tree.last_results.append((self.seq, self.name, self.status, self.result, record.output))
        if self.usage is not None and not self._is_usage_added:
            with lock:
                self._is_usage_added = True
                for ancestor in run.get_lineage():
                    ancestor.usage += self.usage
        if self.failure is not None and self.task is not None:
            self._start_concurrent_group()
        results = admission.evaluate_step(self, self.context)
        record.mark = self.fingerprint
        self._end_record = record
        run.runtime.emit_record(record)
        if results:
            admission.apply_guard_results(results, run)
        for listener in run.tree.listeners:
            listener.on_step_end(self, record)

    def _start_concurrent_group(self) -> None:
        """Group this failed step with the tasks that are queued behind it, since they started together."""
        if self.concurrent_group is None and get_current_task() is self.task:
            self.concurrent_group = object()
            self.run.tree.concurrent_group = self.flow_id, self.concurrent_group
            call_soon(self.task, setattr, self.run.tree, "concurrent_group", None)
