"""The lock that makes admission atomic across all guards."""

import threading

from agentwatch._util.process_state import ProcessService, process_state

# One lock, since a guard can span runs. Re-entrant, since a finalizer can end a step. Call no user code under
# it. Write no record under it either: such a finalizer may have interrupted a thread inside the journal.
lock = threading.RLock()


class _ForkLock(ProcessService):
    def before_fork(self) -> None:
        lock.acquire()

    def after_fork_in_parent(self) -> None:
        lock.release()

    def after_fork_in_child(self) -> None:
        lock.release()


process_state.register(_ForkLock())
