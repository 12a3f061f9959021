"""A pytest plugin that prints all stacks and exits with status 1 when a pytest process stops making progress.

pytest-timeout raises once, in the main thread, and stops its timer at the first failure. It therefore does
not cover teardown after a failure, code that suppresses the exception, collection or interpreter exit. The
timer of faulthandler is a native thread, so it needs no signal, lock or GIL.
"""

import atexit
import faulthandler
import os
import threading

import pytest
import pytest_timeout

# Multiples of pytest-timeout's global timeout. The mechanism nearest to the test must expire first.
TIMEOUT_FACTOR = 1.5
CONTROLLER_TIMEOUT_FACTOR = 2


def pytest_configure(config):
    config.pluginmanager.register(Watchdog(config))


class Watchdog:
    def __init__(self, config):
        self.config = config
        self.is_worker = hasattr(config, "workerinput")
        self.has_crashed_worker = False
        self.stderr_descriptor = os.dup(2)  # pytest redirects descriptor 2 during tests

    def restart_timer(self):
        timeout = pytest_timeout.get_env_settings(self.config).timeout
        if timeout and not pytest_timeout.is_debugging():
            is_controller = self.config.pluginmanager.has_plugin("dsession")
            timeout *= CONTROLLER_TIMEOUT_FACTOR if is_controller else TIMEOUT_FACTOR
            faulthandler.dump_traceback_later(timeout, file=self.stderr_descriptor, exit=True)

    def pytest_sessionstart(self):
        self.restart_timer()

    def pytest_collectreport(self):
        self.restart_timer()

    def pytest_runtest_logreport(self):
        self.restart_timer()

    @pytest.hookimpl(trylast=True)
    def pytest_exception_interact(self):
        self.restart_timer()  # pytest's faulthandler plugin has just cancelled it

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error):
        self.has_crashed_worker |= error is not None
        self.restart_timer()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session):
        self.restart_timer()  # stays armed during interpreter exit
        if self.is_worker:
            # xdist ignores a worker that hangs after its final report, so run the exit steps before it.
            threading._shutdown()
            atexit._run_exitfuncs()
            faulthandler.cancel_dump_traceback_later()  # the worker now waits for the other workers
        elif self.has_crashed_worker and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED  # xdist counts only a crash during a test

    def pytest_terminal_summary(self, terminalreporter):
        if self.has_crashed_worker:
            terminalreporter.write_line("FAILED: a worker hung or crashed. See its stacks above.", red=True)
