from agentwatch import configure, testing, watch_loop, watch_tool

agent = watch_loop(lambda: watch_tool(lambda: "found", name="search")())


def test_save_writes_replayable_recording(cli, tmp_path):
    configure(capture="full")
    agent()
    file = tmp_path / "tests" / "stuck.json"
    assert "(1 step, 1 KB)" in cli("save", "last", file).stdout
    assert cli("save", "last", file, "--json")["bytes"] == file.stat().st_size
    with testing.replay(file):
        assert agent() == "found"


def test_save_keeps_unrelated_file_and_requires_full_capture(cli, tmp_path):
    agent()
    file = tmp_path / "test_agent.py"
    file.write_text("mine")
    assert "is not a recording" in cli("save", "last", file, check=False).stderr
    result = cli("save", "last", file, "--force", check=False)
    assert (
        result.returncode == 1 and "AGENTWATCH_CAPTURE=full" in result.stderr and file.read_text() == "mine"
    )
