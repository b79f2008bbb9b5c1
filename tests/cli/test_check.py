import json
import re

import pytest

from agentenv.cli import main

SOUND = {
    "instruction": "",
    "setup": "echo $AGENTENV_SEED >seed",
    "verify": 'test "$ANSWER" = $AGENTENV_SEED',
    "solution": "submit $(cat seed)",
    "read_only": ["/usr", "/bin", "/lib", "/lib64", "/etc"],
}


@pytest.fixture
def check(tmp_path, capsys):
    def check(*flags, **changes):
        (tmp_path / "task.yaml").write_text(json.dumps(SOUND | changes))
        status = main(["check", str(tmp_path), "--json", "--backend=namespace", *flags])
        [report] = json.loads(capsys.readouterr().out)["tasks"]
        assert status == bool(report["problems"])
        return "\n".join(report["problems"] + report["warnings"])

    return check


@pytest.mark.slow
def test_a_sound_task_passes(check, backend):
    assert check(f"--backend={backend}", "--seeds=1", "--step-timeout=60") == ""


def test_the_built_in_tasks_are_sound(capsys):
    assert main(["check", "--backend=namespace", "--seeds=1"]) == 0
    printed = capsys.readouterr().out
    assert "24 of 24 tasks are sound" in printed
    assert "Warning" not in printed


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"solution": "echo oops; submit 0"}, "seed 1: The solution scores 0, not 1.\noops"),
        ({"verify": "true"}, "Doing nothing succeeds"),
        ({"verify": 'test "$ANSWER" || exit 127'}, "Doing nothing is an error"),
        ({"verify": 'test "$ANSWER" || grep -q 1 /tmp/reward'}, "forged reward file earns 1"),
        ({"verify": 'test "$ANSWER" && echo 1.$SRANDOM >$REWARD_FILE'}, "does not repeat"),
        (
            {"setup": "echo $AGENTENV_SEED >seed; echo $SRANDOM >noise"},
            "different starts, in /app/noise",
        ),
        ({"verify": "echo 'Could not resolve host: x.example'; false"}, "tries to download"),
        ({"setup": "false"}, "cannot start"),
        ({"verfy": ""}, "did you mean 'verify'"),
        ({"read_only": []}, "^Replacing the shell earns full reward"),
        ({"solution": ""}, "^It has no solution"),
    ],
)
def test_each_flaw_is_named(check, changes, finding):
    assert re.search(finding, check(**changes))
