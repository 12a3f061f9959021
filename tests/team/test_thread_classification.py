"""Tests that the deadlock detector recognizes the threads that agentwatch starts."""

import threading

from agentwatch._util import threads
from agentwatch._util.cpython.blocked_threads import get_top_frames
from agentwatch.team._deadlock import stacks


def test_library_thread_is_background_thread():
    stop = threading.Event()
    thread = threads.start_thread("test", stop.wait)
    try:
        assert stacks.is_background_thread(thread, get_top_frames()[thread.ident])
        assert not stacks.is_background_thread(threading.current_thread(), None)
    finally:
        stop.set()
        thread.join()


def test_idle_step_thread_does_not_prevent_deadlock(python):
    program = """
        import threading
        from agentwatch import Deadlock, guard, team, watch_loop, watch_tool

        @watch_tool
        @guard.timeout(600, in_place=False)
        def generate_threads():
            yield threading.current_thread()
            yield threading.current_thread()

        def read_mailbox(name):
            try:
                with watch_loop(name):
                    mailboxes[name].get()
            except Deadlock as error:
                print(*sorted(error.details["cycle"]))
                for mailbox in mailboxes.values():
                    mailbox.put("stop")

        mailboxes = {name: team.Mailbox(name) for name in "ab"}
        stream = generate_threads()
        step_thread = next(stream)
        assert step_thread is not threading.current_thread()
        reader = threading.Thread(target=read_mailbox, args=["a"])
        reader.start()
        read_mailbox("b")
        reader.join()
        assert next(stream) is step_thread
    """
    assert python(program).stdout == "a b\n"


def test_busy_step_thread_prevents_deadlock(python):
    program = """
        import contextlib, threading, time
        from agentwatch import guard, team, watch_loop, watch_tool

        @watch_tool
        @guard.timeout(0.05, in_place=False)
        def set_event_late():
            time.sleep(0.6)
            event.set()

        def fill_mailboxes():
            event.wait()
            for mailbox in mailboxes:
                mailbox.put("go")

        def read_mailbox(mailbox):
            with watch_loop(mailbox.name):
                received.append(mailbox.get())

        event = threading.Event()
        received = []
        mailboxes = [team.Mailbox(name) for name in "ab"]
        with contextlib.suppress(TimeoutError):
            set_event_late()
        threading.Thread(target=fill_mailboxes).start()
        reader = threading.Thread(target=read_mailbox, args=[mailboxes[0]])
        reader.start()
        read_mailbox(mailboxes[1])
        reader.join()
        print(*received)
    """
    assert python(program).stdout == "go go\n"
