import errno
import os
import webbrowser

import pytest

from agentwatch import watch_loop
from tests.support.journals import run_command_in_process


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_id(directory):
    with watch_loop("café") as started:
        return started.id


def test_report_writes_private_file_named_after_run(run_id, directory, cli):
    result = cli("report", "--json", umask=0)
    [path] = directory.iterdir()
    assert (result["id"], result["path"], path.name) == (run_id, str(path), f"agentwatch-{run_id[:10]}.html")
    assert path.stat().st_mode & 0o777 == 0o600
    assert "<h1>café</h1>" in path.read_text(encoding="utf-8")


def test_existing_report_or_empty_file_is_replaced_with_private_mode(run_id, directory, capsys):
    path = directory / "out.html"
    path.touch()
    for name in ("first", "second"):
        path.chmod(0o644)
        with watch_loop(name):
            pass
        assert run_command_in_process(capsys, "report", "-o", "out.html") == (0, f"{path}\n", "")
        assert f"<h1>{name}</h1>" in path.read_text(encoding="utf-8")
        assert path.stat().st_mode & 0o777 == 0o600
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert run_command_in_process(capsys, "report", "-o", "out.html")[0] == 0


@pytest.mark.parametrize("content", [b"<!doctype html>\n<p>My site", b"\xff\xfe\x00"])
def test_unrelated_file_is_replaced_only_with_force(run_id, directory, capsys, content):
    path = directory / "index.html"
    path.write_bytes(content)
    status, _, error = run_command_in_process(capsys, "report", "-o", path)
    assert status == 1 and "is not a report" in error and "--force" in error
    assert path.read_bytes() == content
    assert run_command_in_process(capsys, "report", "-o", path, "--force")[0] == 0
    assert run_id in path.read_text(encoding="utf-8")


def test_symlinks_and_pipes_are_rejected_even_with_force(run_id, directory, capsys):
    (directory / "link").symlink_to(directory / "elsewhere")
    os.mkfifo(directory / "pipe")
    for name in ("link", "pipe"):
        status, _, error = run_command_in_process(capsys, "report", "-o", name, "--force")
        assert status == 1 and "Specify a regular file" in error
    assert (directory / "link").is_symlink() and (directory / "pipe").is_fifo()
    assert not (directory / "elsewhere").exists()


def test_failed_write_keeps_previous_report_and_removes_temporary_file(
    run_id, directory, capsys, monkeypatch
):
    run_command_in_process(capsys, "report")
    before = {path: path.read_bytes() for path in directory.iterdir()}

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    status, _, error = run_command_in_process(capsys, "report")
    assert status == 1 and "No space left on device" in error
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "missing/report.html"], "There is no directory"),
        (["-o", "missing/"], "There is no directory"),
        (["-o", "x" * 300], "could not be written"),
        (["-o", "-", "--json"], "need a file"),
        (["zzzz"], "zzzz"),
    ],
)
def test_invalid_arguments_print_error(run_id, directory, capsys, arguments, message):
    status, _, error = run_command_in_process(capsys, "report", *arguments)
    assert status == 1 and message in error
    assert not list(directory.iterdir())


def test_dash_output_writes_to_stdout(run_id, directory, capsys):
    status, page, _ = run_command_in_process(capsys, "report", "-o", "-")
    assert status == 0 and page.startswith("<!doctype html>") and "café" in page
    assert not list(directory.iterdir())


def test_open_option_passes_uri_and_warns_without_browser(run_id, directory, capsys, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    status, _, error = run_command_in_process(capsys, "report", "--open", "-o", "my report.html")
    assert opened == [(directory / "my report.html").as_uri()]
    assert status == 0 and "No browser was found" in error
