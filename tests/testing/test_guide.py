"""Executes the files and commands of the tutorial at the top of docs/testing.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.model_server import ModelServer
from tests.testing.agents import SINGLE_PLUGIN_ENVIRONMENT

GUIDE = (Path(__file__).parents[2] / "docs" / "testing.md").read_text(encoding="utf-8").split("\n## ")[1]


def find_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", GUIDE, re.MULTILINE | re.DOTALL)


def test_tutorial_test_fails_before_fix_and_passes_after(tmp_path):
    def run_command(command):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        variables = os.environ | server.env | SINGLE_PLUGIN_ENVIRONMENT | {"PATH": path}
        process = subprocess.run(
            command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=100
        )
        return process.returncode, process.stdout + process.stderr

    for source in find_code_blocks("py"):
        (tmp_path / source.splitlines()[0].removeprefix("# ")).write_text(source)
    agent, why, save, test = re.findall(r"^\$ (.*)", "".join(find_code_blocks("console")), re.MULTILINE)
    with ModelServer(["purple kettle"]) as server:
        assert "LoopDetected" in run_command(agent)[1]
    assert "search" in run_command(why)[1] and run_command(save)[0] == 0

    status, output = run_command(test)
    assert status == 1 and "LoopDetected" in output and "search" in output.partition("- agentwatch why -")[2]

    lines = find_code_blocks("diff")[0].splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    (tmp_path / "agent.py").write_text((tmp_path / "agent.py").read_text().replace(old, new))
    status, output = run_command(test)
    assert status == 0, output
