"""Runs a step with `in_place=False` on a thread of its own, which can be abandoned at the deadline."""

import queue
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from agentwatch._core.flows import current_flow
from agentwatch._core.middleware import Body
from agentwatch._core.state import current_context
from agentwatch._util import threads
from agentwatch.guard._timeout.deadline import Deadline


class _Job:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.result: Any = None
        self.error: BaseException | None = None
        self.done = threading.Event()
        # The first of the two threads to acquire it decides whether the caller gets the outcome.
        self.claim = threading.Lock()


class WorkerThread:
    """Serves one attempt at one step: its call, and then each item of its stream."""

    is_abandoned = False

    def __init__(
        self, on_start: Callable[[], None], on_late_outcome: Callable[[BaseException | None], None]
    ) -> None:
        """Start the thread, which calls `on_start` and `on_late_outcome`. Raise RuntimeError on failure."""
        self._context = copy_context()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._on_start = on_start
        self._on_late_outcome = on_late_outcome
        threads.start_thread(threads.STEP_THREAD_NAME, self._run_jobs)

    def call(self, body: Body, deadline: Deadline) -> Any:
        """Return or raise the outcome of `body`, or raise an `Interrupt` at `deadline`."""
        initial_context = self._context.copy()
        job = _Job(body)
        try:
            self._jobs.put(job)
            while not job.done.wait(min(max(deadline.get_remaining(), 0), threading.TIMEOUT_MAX)):
                if deadline.get_remaining() <= 0:
                    break
        except BaseException:
            if self._abandon_job(job):
                deadline.interrupt()  # so that its further steps are refused
            raise
        if self._abandon_job(job):
            raise deadline.interrupt()
        for variable, value in self._context.items():  # the caller sees what the step has set
            if (
                variable not in (current_context, current_flow)
                and initial_context.get(variable, job) is not value
            ):
                variable.set(value)
        if job.error is not None:
            raise job.error
        return job.result

    def close(self) -> None:
        """End the thread once its current job has ended."""
        self._jobs.put(None)

    def _abandon_job(self, job: _Job) -> bool:
        """Mark `job` as abandoned and return True, or return False if it has already ended."""
        self.is_abandoned = job.claim.acquire(blocking=False)
        return self.is_abandoned

    def _run_jobs(self) -> None:
        self._on_start()
        jobs = self._jobs
        while (job := jobs.get()) is not None:
            try:
                job.result = self._context.run(job.body)
            except BaseException as error:
                job.error = error
            if job.claim.acquire(blocking=False):
                job.done.set()
            else:
                self._on_late_outcome(job.error)
