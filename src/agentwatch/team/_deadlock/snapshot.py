"""A snapshot of the wait-for graph of this process. Its nodes are the IDs of threads, tasks and runs."""

import threading
from collections.abc import Collection, Iterable
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple, cast
lazy import asyncio

from agentwatch import _events as events
from agentwatch._util.cpython import asyncio_tasks, blocked_threads
from agentwatch._util.cpython.conditions import find_condition_waiter
from agentwatch._util.wait_graph import find_blocked_nodes, find_terminal_cycles
from agentwatch.team._deadlock import stacks
from agentwatch.team._deadlock.agents import AgentIndex
from agentwatch.team._deadlock.wait import Wait, Worker, get_worker_name
from agentwatch.team._streams import stream_registry


class DeadlockCandidate(NamedTuple):
    waits: list[Wait]  # in cycle order
    members: list[events.DeadlockMember]  # the details of `waits`, and of the workers that only join another
    fingerprint: frozenset[object]  # equal in two snapshots only if no member has made progress


class WaitGraphSnapshot:
    def __init__(self, waits: dict[int, Wait]) -> None:
        self._waits = waits
        self._agents = AgentIndex(waits)
        self._blocking_waits: dict[int, Wait] = {}  # the waits that were found to block their worker
        self._untargeted_waits: list[Wait] = []  # any worker could end these
        self._joining_worker_ids: set[int] = set()

    def find_candidates(self, start_waits: Iterable[Wait]) -> list[DeadlockCandidate]:
        """Return the cycles of blocked workers that are reachable from `start_waits`."""
        edges = find_blocked_nodes((wait.worker_id for wait in start_waits), self._find_unblockers)
        self._add_inferred_edges(edges)
        candidates = [self._build_candidate(node_ids, edges) for node_ids in find_terminal_cycles(edges)]
        return [candidate for candidate in candidates if candidate.waits]

    def has_implicit_timeout(self, wait: Wait) -> bool:
        """Return whether an enclosing timeout or the body of `wait` can end it without another worker."""
        if wait.task is not None and asyncio_tasks.is_suspended(wait.task):
            return asyncio_tasks.has_timeout(wait.task)
        top_frame = self._top_frames.get(wait.thread_id)
        return wait.target.kind == "agent" and (top_frame is None or stacks.can_resume(top_frame))

    def _add_inferred_edges(self, edges: dict[int, Collection[int]]) -> None:
        """Add the likely edges of the untargeted waits to `edges`, for the error message only.

        All threads are blocked, so these waits cannot complete regardless of their edges.
        """
        unattributed_ids = []
        for wait in self._untargeted_waits:
            signaler_ids = self._get_past_signalers(wait)
            if not signaler_ids:
                unattributed_ids.append(wait.worker_id)
                signaler_ids = [other_id for other_id in self._blocking_waits if other_id != wait.worker_id]
            edges[wait.worker_id] = signaler_ids
        if len(unattributed_ids) > 1:
            for index, worker_id in enumerate(unattributed_ids):
                edges[unattributed_ids[index - 1]] = [worker_id]

    def _find_unblockers(self, node_id: int) -> Collection[int] | None:
        """Return the IDs of the nodes that can each unblock `node_id`, or None if it is not blocked."""
        run = self._agents.runs.get(node_id)
        if run is not None:
            return list(self._agents.iterate_run_nodes(run))
        wait = self._waits.get(node_id)
        worker = self._agents.workers.get(node_id)
        task = None if isinstance(worker, threading.Thread) else worker
        loop_blocker_id = None if task is None else self._loop_blocker_ids.get(task.get_loop())
        if loop_blocker_id is not None and loop_blocker_id != node_id:
            return [loop_blocker_id]
        if wait is None:
            return self._find_task_unblockers(task) if task else self._find_thread_unblockers(node_id)
        if wait.has_timeout or not wait.is_active():
            return None
        if task is not None and not asyncio_tasks.is_suspended(task) and loop_blocker_id is None:
            return None
        signaler_ids = self._find_possible_signalers(wait)
        if signaler_ids is None or self.has_implicit_timeout(wait):
            return None
        if wait.target.kind in ("agent", "message") and wait.agent in self._pending_recipients:
            return None
        self._blocking_waits[node_id] = wait
        if not signaler_ids:
            self._untargeted_waits.append(wait)
            return self._get_past_signalers(wait)
        return signaler_ids

    def _find_possible_signalers(self, wait: Wait) -> list[int] | None:
        """Return the nodes that can end `wait`, or None if they are unknown.

        The list is empty if any worker could end `wait` but all threads are blocked.
        """
        if wait.target.kind == "lock":
            holder = wait.target.holder
            holder_id = holder and self._agents.add_worker(holder.worker)
            return [holder_id] if holder_id else None
        ids_per_agent = [self._agents.resolve_name(name, wait) for name in wait.awaited_agents]
        if ids_per_agent and all(ids_per_agent):
            reader_ids = self._get_past_signalers(wait) if wait.target.kind == "room" else []
            return [node_id for node_ids in ids_per_agent for node_id in node_ids] + reader_ids
        return [] if wait.target.kind != "agent" and self._is_process_blocked else None

    def _get_past_signalers(self, wait: Wait) -> list[int]:
        worker_ids = [self._agents.add_worker(worker) for worker in list(wait.target.past_signalers)]
        return [worker_id for worker_id in worker_ids if worker_id and worker_id != wait.worker_id]

    def _find_thread_unblockers(self, thread_id: int) -> list[int] | None:
        top_frame = self._top_frames.get(thread_id)
        if top_frame is None:
            return None
        joined_thread = blocked_threads.find_joined_thread(top_frame)
        if joined_thread:
            return self._add_join(thread_id, [joined_thread])
        return [] if self._is_process_blocked else None

    def _find_task_unblockers(self, task: asyncio.Task[Any]) -> list[int] | None:
        if not asyncio_tasks.is_suspended(task) or asyncio_tasks.has_timeout(task):
            return None
        awaited_tasks = asyncio_tasks.find_awaited_tasks(task)
        if awaited_tasks:
            return self._add_join(id(task), awaited_tasks)
        return [] if self._is_process_blocked else None

    def _add_join(self, worker_id: int, joined_workers: Iterable[Worker]) -> list[int] | None:
        """Mark `worker_id` as joining. Return the IDs of `joined_workers`, or None if one has ended."""
        self._joining_worker_ids.add(worker_id)
        joined_ids = [self._agents.add_worker(worker) for worker in joined_workers]
        return None if None in joined_ids else [joined_id for joined_id in joined_ids if joined_id]

    @cached_property
    def _pending_recipients(self) -> set[str]:
        return stream_registry.find_pending_recipients()

    @cached_property
    def _top_frames(self) -> dict[int, FrameType]:
        return blocked_threads.get_top_frames()

    @cached_property
    def _threads(self) -> dict[int | None, threading.Thread]:
        return {thread.ident: thread for thread in threading.enumerate()}

    @cached_property
    def _loop_blocker_ids(self) -> dict[object, int]:
        """The ID of each task that blocks its event loop in a synchronous wait, by event loop."""
        return {
            wait.task.get_loop(): wait.worker_id
            for wait in self._waits.values()
            if wait.task is not None
            and getattr(wait.task.get_coro(), "cr_running", False)
            and self._is_blocking_thread(wait)
        }

    def _is_blocking_thread(self, wait: Wait) -> bool:
        top_frame = self._top_frames.get(wait.thread_id)
        if top_frame is None or not wait.is_active():
            return False
        if stacks.is_in_semaphore_wait(top_frame):
            return True
        return wait.target.kind == "agent" and not stacks.can_resume(top_frame)

    @cached_property
    def _is_process_blocked(self) -> bool:
        """Whether all application threads are blocked indefinitely, and no signal handler can wake one."""
        are_threads_blocked = all(
            stacks.is_blocked_indefinitely(top_frame)
            or (stacks.is_in_semaphore_wait(top_frame) and self._has_indefinite_wait(thread_id))
            or stacks.is_background_thread(self._threads.get(thread_id), top_frame)
            for thread_id, top_frame in self._top_frames.items()
        )
        return are_threads_blocked and not stacks.has_application_signal_handler()

    def _has_indefinite_wait(self, thread_id: int) -> bool:
        """Return whether the wait that blocks the thread `thread_id` is active and has no timeout."""
        wait = self._waits.get(thread_id)
        if wait is None:
            blocking_waits = (self._waits[task_id] for task_id in self._loop_blocker_ids.values())
            wait = next((other for other in blocking_waits if other.thread_id == thread_id), None)
        return wait is not None and wait.is_active() and not wait.has_timeout

    def _build_candidate(self, node_ids: list[int], edges: dict[int, Collection[int]]) -> DeadlockCandidate:
        waits = []
        members: list[events.DeadlockMember] = []
        for node_id in node_ids:
            if node_id in self._blocking_waits:
                waits.append(self._blocking_waits[node_id])
                members.append(self._build_member(waits[-1]))
            elif node_id in self._joining_worker_ids:
                names = [self._get_agent_name(joined) for joined in edges[node_id] if joined in node_ids]
                members.append({"agent": self._get_agent_name(node_id), "on": "join", "for": names})
        fingerprint: list[object] = [*node_ids, *waits]
        fingerprint += [self._get_blocking_point(wait) for wait in waits if wait.target.kind == "agent"]
        if self._untargeted_waits:  # a notified thread appears blocked until it is scheduled
            fingerprint += [
                stacks.read_context_switches(thread)
                for thread in self._threads.values()
                if not stacks.is_background_thread(thread, self._top_frames.get(thread.ident or 0))
            ]
        return DeadlockCandidate(waits, members, frozenset(fingerprint))

    def _get_blocking_point(self, wait: Wait) -> object:
        """Return a value that is constant while the body of the declared `wait` blocks in one call."""
        if wait.task is not None and asyncio_tasks.is_suspended(wait.task):
            return asyncio_tasks.get_awaited_future(wait.task)
        top_frame = self._top_frames[wait.thread_id]
        condition_waiter = find_condition_waiter(top_frame)
        if condition_waiter:
            return condition_waiter
        thread = self._threads.get(wait.thread_id)
        return id(top_frame), top_frame.f_lasti, thread and stacks.read_context_switches(thread)

    def _build_member(self, wait: Wait) -> events.DeadlockMember:
        member = cast(events.DeadlockMember, wait.build_details())
        if wait.run:
            member["run"] = wait.run.id
        if wait.task is not None and wait.task.get_loop() in self._loop_blocker_ids:
            member["blocks_loop"] = True
        return member

    def _get_agent_name(self, worker_id: int) -> str:
        if worker_id in self._waits:
            return self._waits[worker_id].agent
        worker = self._agents.workers.get(worker_id)
        return self._agents.find_run_name(worker_id) or (get_worker_name(worker) if worker else "a thread")
