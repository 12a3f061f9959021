"""Finds and runs the server programs that tests require."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile

import pytest

from tests.support.waiting import wait_until


def require_program(*names):
    """Return the path of the first of `names` on PATH. If there is none, skip the test, or fail in CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    message = f"{' or '.join(names)} is not on PATH"
    if os.environ.get("AGENTWATCH_TEST_REQUIRE_SERVERS") == "1":
        pytest.fail(f"{message}, and AGENTWATCH_TEST_REQUIRE_SERVERS=1 requires it")
    pytest.skip(message)


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def find_free_port():
    return find_free_ports(1)[0]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def run_server(command, *ports, **options):
    """Run `command` during the block, which starts once the process listens on all loopback `ports`."""
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, stdout=output, stderr=output, **options) as process,
    ):

        def is_ready():
            if process.poll() is not None:
                output.seek(0)
                pytest.fail(f"{command[0]} exited with {process.returncode}:\n{output.read()[-3000:]}")
            return all(map(is_listening, ports))

        try:
            wait_until(is_ready, 60)
            yield process
        finally:
            process.kill()
