"""Resolves an agent name to the runs, threads and tasks that execute for that agent."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any
lazy import asyncio

from agentwatch._core.state import ROOT_CONTEXT, RunState, current_context
from agentwatch._runtime.registry import registry
from agentwatch._util.tasks import is_trio_task
from agentwatch.team._deadlock.wait import Wait, Worker, get_worker_id, get_worker_name


class AgentIndex:
    """A snapshot of the agents of this process. `runs` and `workers` map node IDs to their objects."""

    def __init__(self, waits: dict[int, Wait]) -> None:
        self._waits = waits
        self.runs: dict[int, RunState] = {}
        self.workers: dict[int, Worker] = {id(wait.task): wait.task for wait in waits.values() if wait.task}

    def add_worker(self, worker: Worker) -> int | None:
        """Index `worker` and return its node ID, or return None if it has ended."""
        worker_id = get_worker_id(worker)
        if worker_id is not None:
            self.workers[worker_id] = worker
        return worker_id

    def resolve_name(self, name: str, wait: Wait) -> list[int]:
        """Return the IDs of the runs or workers that `name` refers to in `wait`, or an empty list."""
        include_waiter = wait.target.kind == "room"
        runs = self._find_nearest_runs(name, wait.run, include_waiter)
        if runs:
            return [self._add_run(run) for run in runs]
        tree = wait.run and wait.run.tree
        worker_ids = [
            other.worker_id
            for other in self._waits_by_agent[name]
            if (other.run and other.run.tree) is tree and (include_waiter or other is not wait)
        ]
        return worker_ids and [*worker_ids, *self._worker_ids_by_name[name]]

    def find_run_name(self, worker_id: int) -> str | None:
        """Return the name of the innermost run that started on the worker `worker_id`, or None."""
        for run in reversed(self._live_runs):
            if self._add_thread_or_task(run.thread_id, run.task) == worker_id:
                return run.name
        return None

    def iterate_run_nodes(self, run: RunState) -> Iterator[int]:
        """Yield the node IDs of the threads, tasks and child runs of `run`."""
        yield self._add_thread_or_task(run.thread_id, run.task)
        for boundary in list(run.bound_boundaries):
            if boundary.task_id is not None:
                yield boundary.task_id
        yield from self._worker_ids_by_run[run]
        yield from map(self._add_run, self._runs_by_parent[run])

    def _find_nearest_runs(
        self, name: str, waiting_run: RunState | None, include_waiter: bool
    ) -> list[RunState]:
        """Return the runs named `name` in the innermost scope that has any, or an empty list.

        The search starts at the children of `waiting_run`, and continues with the children of each ancestor
        and the root runs. `waiting_run` itself matches only if `include_waiter` is true.
        """
        lineage = waiting_run.get_lineage() if waiting_run else []
        for parent in [*lineage, None]:
            runs = self._runs_by_parent_and_name[parent, name]
            matches = [run for run in runs if include_waiter or run is not waiting_run]
            if matches:
                return matches
        return []

    def _add_run(self, run: RunState) -> int:
        self.runs[id(run)] = run
        return id(run)

    def _add_thread_or_task(self, thread_id: int, task: asyncio.Task[Any] | None) -> int:
        """Index `task` and return its node ID, or return `thread_id` if `task` is None."""
        if task is None:
            return thread_id
        if not is_trio_task(task):
            self.workers[id(task)] = task
        return id(task)

    @cached_property
    def _live_runs(self) -> list[RunState]:
        runs = [run for runtime in list(registry.runtimes) for run in list(runtime.live_runs.values())]
        return [run for run in runs if not run.start_record.lone]

    @cached_property
    def _runs_by_parent(self) -> defaultdict[RunState | None, list[RunState]]:
        runs = defaultdict[RunState | None, list[RunState]](list)
        for run in self._live_runs:
            runs[run.parent].append(run)
        return runs

    @cached_property
    def _runs_by_parent_and_name(self) -> defaultdict[tuple[RunState | None, str], list[RunState]]:
        runs = defaultdict[tuple[RunState | None, str], list[RunState]](list)
        for run in self._live_runs:
            runs[run.parent, run.name].append(run)
        return runs

    @cached_property
    def _waits_by_agent(self) -> defaultdict[str, list[Wait]]:
        waits = defaultdict[str, list[Wait]](list)
        for wait in self._waits.values():
            waits[wait.agent].append(wait)
        return waits

    @cached_property
    def _tasks(self) -> list[asyncio.Task[Any]]:
        tasks = [run.task for run in self._live_runs if run.task and not is_trio_task(run.task)]
        tasks += [wait.task for wait in self._waits.values() if wait.task]
        loops = {task.get_loop() for task in tasks}
        return [task for loop in loops for task in sys.modules["asyncio"].all_tasks(loop)]

    @cached_property
    def _worker_ids_by_name(self) -> defaultdict[str, list[int]]:
        worker_ids = defaultdict[str, list[int]](list)
        workers: list[Worker] = [*threading.enumerate(), *self._tasks]
        for worker in workers:
            worker_id = self.add_worker(worker)
            if worker_id is not None:
                worker_ids[get_worker_name(worker)].append(worker_id)
        return worker_ids

    @cached_property
    def _worker_ids_by_run(self) -> defaultdict[RunState | None, list[int]]:
        """The IDs of the workers that have a wait, an open step or a task context in each run."""
        worker_ids = defaultdict[RunState | None, list[int]](list)
        for wait in self._waits.values():
            worker_ids[wait.run].append(wait.worker_id)
        for tree in {run.tree for run in self._live_runs}:
            for step in list(tree.open_steps.values()):
                worker_ids[step.run].append(self._add_thread_or_task(step.thread_id, step.task))
        for task in self._tasks:
            context = task.get_context().get(current_context, ROOT_CONTEXT)
            worker_ids[context.run].append(self._add_thread_or_task(0, task))
        return worker_ids
