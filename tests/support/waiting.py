import time


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value
