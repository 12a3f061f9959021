import os

import pytest

from agentwatch._demo import SCENARIOS
from tests.support.journals import run_command_in_process

EXPECTED_FINDINGS = {
    "loop": ["loop"],
    "rate-limit": ["rate_limit"],
    "hang": ["stalled"],
    "overspend": ["context_bloat", "budget"],
    "unreadable": ["parse_failure"],
    "kill": ["died"],
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario_reports_expected_findings(scenario, cli, stored, tmp_path):
    result = cli(
        "demo", *[scenario] * (scenario != "loop"), cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    )

    timeline, _, findings = result.stdout.partition("$ agentwatch why")
    assert "line too long" in timeline
    assert [line[3:] for line in findings.splitlines() if line[:1].isdigit()] == EXPECTED_FINDINGS[scenario]
    assert result.stderr == ""
    assert stored().status in ("halted", "failed", "died")  # nothing is left running
    assert list(tmp_path.iterdir()) == []


def test_unknown_scenario_error_lists_valid_names(capsys):
    status, _, err = run_command_in_process(capsys, "demo", "fire")
    assert status == 1 and "rate-limit" in err
