from agentwatch import history
from agentwatch._journal import control
from agentwatch.history import _control
from tests.support.journals import Journal, run_command_in_process


def test_nudge_and_stop_reach_run_in_another_process(spawn, cli, stored):
    agent = spawn("""
        import itertools, time
        from agentwatch import Halted, watch_loop, watch_tool

        work = watch_tool(lambda number: time.sleep(0.01) or number)
        try:
            with watch_loop("agent") as run:
                print("started")
                for number in itertools.count():
                    work(number)
                    if advice := run.advice():
                        print(advice)
        except Halted as halt:
            print(type(halt).__name__)
    """)
    assert agent.stdout.readline() == "started\n"
    cli("nudge", "last", "try", "--force", "instead")
    assert agent.stdout.readline() == "try --force instead\n"
    cli("stop", "last", "--reason", "too expensive")
    assert agent.communicate(timeout=60)[0] == "Stopped\n"
    assert (stored().status, stored().reason) == ("halted", "stopped")
    assert "too expensive" in stored().end.halt.message


def test_message_to_unresponsive_process_is_queued_and_delivered_once(store, capsys, monkeypatch):
    monkeypatch.setattr(_control, "_DELIVERY_TIMEOUT_SECONDS", 0)
    run = Journal(store).start_run()
    assert history.nudge(run.id, "first") is False
    assert "has not read the stop yet" in run_command_in_process(capsys, "stop", run.id)[1]
    assert control.collect_messages(store, lambda _: False) == []
    assert control.collect_messages(store, run.id.__eq__) == [
        (run.id, "nudge", "first"),
        (run.id, "stop", ""),
    ]
    assert control.collect_messages(store, run.id.__eq__) == []
