"""Writes runs directly to a journal, with timestamps and usage that the test specifies."""

import os
import time

from agentwatch._cli import main
from agentwatch._journal import layout
from agentwatch._journal.writer import JournalWriter
from agentwatch._records import Event, ModelCall, RunEnd, RunStart, StepEnd, StepStart, Usage

SECOND = 10**9
DAY = 86400 * SECOND


class Journal:
    def __init__(self, directory, limit=10**9):
        self.faults = []
        self.writer = JournalWriter(
            directory, limit, lambda kind, message, error=None: self.faults.append(kind)
        )

    def start_run(self, name="agent", **fields):
        return ScriptedRun(self.writer, name, **fields)


class ScriptedRun:
    def __init__(self, writer, name, *, run_id=None, parent=None, at=None, **fields):
        self.writer = writer
        self.at = at
        self.id = run_id or os.urandom(8).hex()
        self.root = parent.root if parent else self
        self.seq = 0
        if parent:
            fields["parent_run"] = parent.id
        writer.append(RunStart(self.id, self.get_time_ns(), name, self.root.id, **fields))

    def get_time_ns(self):
        return time.time_ns() if self.at is None else self.at

    def wait(self, seconds):
        self.at = self.get_time_ns() + int(seconds * SECOND)

    def open(self, name="tool", kind="tool", **fields):
        self.root.seq += 1
        seq = self.root.seq
        self.writer.append(
            StepStart(self.id, self.get_time_ns(), seq, kind, name, seq, f"{seq:032x}", **fields)
        )
        return seq

    def close(self, seq, status="ok", **fields):
        self.writer.append(StepEnd(self.id, self.get_time_ns(), seq, status, **fields))

    def add_step(self, name="tool", input="", **fields):
        self.close(self.open(name, input=input), **fields)

    def add_llm_call(self, model="small", provider="acme", seconds=0, status="ok", error=None, **usage):
        seq = self.open("think", "llm", model=model)
        if seconds:
            self.wait(seconds)
        self.close(seq, status, error=error, llm=ModelCall(model, provider, Usage(calls=1, **usage)))

    def add_event(self, kind, seq=0, content="", **details):
        self.writer.append(Event(self.id, self.get_time_ns(), kind, seq, details, content))

    def end_run(self, status="finished", **fields):
        self.writer.append(RunEnd(self.id, self.get_time_ns(), status, last_seq=self.root.seq, **fields))
        return self.id


def list_segment_paths(store):
    return sorted((store / layout.JOURNAL).glob("*.jsonl"))


def get_journal_size(store):
    return sum(segment.size for segment in layout.list_segments(store))


def run_command_in_process(capsys, *words):
    """Run the command `words` in this process, and return its exit status, stdout and stderr."""
    try:
        main([str(word) for word in words])
    except SystemExit as system_exit:
        return system_exit.code, *capsys.readouterr()
    raise AssertionError("the command did not exit")
