import selectors
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentwatch._util.cpython import blocked_threads, conditions
from tests.support.waiting import wait_until


def get_top_frame(thread):
    return blocked_threads.get_top_frames()[thread.ident]


def start_thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


@pytest.mark.parametrize("timeout", [None, 60])
def test_condition_wait_is_indefinite_only_without_timeout(timeout):
    event = threading.Event()
    thread = start_thread(event.wait, timeout)
    wait_until(lambda: conditions.find_condition_waiter(get_top_frame(thread)))
    assert blocked_threads.is_in_blocking_module(get_top_frame(thread))
    assert blocked_threads.is_waiting_for_thread(get_top_frame(thread)) == (timeout is None)
    event.set()
    thread.join()


def test_joined_thread_is_found():
    event = threading.Event()
    joined = start_thread(event.wait)
    joining = start_thread(joined.join)
    wait_until(lambda: blocked_threads.find_joined_thread(get_top_frame(joining)) is joined)
    assert blocked_threads.is_waiting_for_thread(get_top_frame(joining))
    event.set()
    joining.join()


def test_idle_pool_thread_is_waiting():
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.current_thread).result()
        wait_until(lambda: blocked_threads.is_waiting_for_thread(get_top_frame(thread)))


def test_main_thread_is_waiting_during_shutdown(python):
    program = """
        import threading, time
        from agentwatch._util.cpython.blocked_threads import get_top_frames, is_waiting_for_thread

        def poll_main_thread():
            while not is_waiting_for_thread(get_top_frames()[threading.main_thread().ident]):
                time.sleep(0.01)
            print("waiting")

        threading.Thread(target=poll_main_thread).start()
    """
    assert python(program).stdout == "waiting\n"


def test_select_without_timeout_is_recognized():
    reader, writer = socket.socketpair()
    with reader, writer, selectors.DefaultSelector() as selector:
        selector.register(reader, selectors.EVENT_READ)
        thread = start_thread(selector.select)
        wait_until(lambda: blocked_threads.is_polling_without_timeout(get_top_frame(thread)))
        writer.send(b"x")
        thread.join()
