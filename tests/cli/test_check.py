import json
import re
import threading

import pytest

import agentenv
from agentenv.cli import main
from agentenv.evaluation.diagnosis import lacks_a_download

SOUND = {
    "instruction": "",
    "setup": "echo $AGENTENV_SEED >seed",
    "verify": 'test "$ANSWER" = $AGENTENV_SEED',
    "solution": "submit $(cat seed)",
}


@pytest.fixture
def check(tmp_path, capsys):
    def check(*flags, **changes):
        (tmp_path / "task.yaml").write_text(json.dumps(SOUND | changes))
        status = main(["check", str(tmp_path), "--json", "--backend=namespace", *flags])
        [report] = json.loads(capsys.readouterr().out)["tasks"]
        assert status == bool(report["problems"])
        assert (report["verdict"] == "failed") == status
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
        ({"verify": 'test "$ANSWER" || grep -q 1 /tmp/reward'}, "forged reward file earns full"),
        ({"verify": 'test "$ANSWER" && echo 1.$SRANDOM >$REWARD_FILE'}, "does not repeat"),
        (
            {"setup": "echo $AGENTENV_SEED >seed; echo $SRANDOM >noise"},
            "different starts, in /app/noise",
        ),
        ({"verify": "echo 'Could not resolve host: x.example'; false"}, "tries to download"),
        ({"solution": "curl() { echo Could not resolve host; }; curl"}, "It tries to download"),
        ({"solution": "sleep 99", "limits": {"step_timeout": 0.2}}, "stopped at its time-out"),
        ({"verify": 'test "$ANSWER" || echo 0.25 >$REWARD_FILE'}, "^Doing nothing earns 0.25"),
        (
            {
                "verify": "printf '1..1\\nok 1 - test_sum' >$REWARD_FILE",
                "fail_to_pass": ["test_sun"],
            },
            "no test 'test_sun', but a test named 'test_sum'",
        ),
        (
            {
                "verify": "printf '1..2\\nok 1 - a\\n%s 2 - b' ${ANSWER:+ok} >$REWARD_FILE",
                "fail_to_pass": ["a", "b"],
            },
            r"^These fail_to_pass tests pass before any work: a \(passed\)",
        ),
        (
            {
                "verify": ". ./lib.sh; test $(two) = 2",
                "solution": "echo 'two() { echo 2; }' >lib.sh",
            },
            "An early exit with status 0 in a shell script earns full reward",
        ),
        (
            {"artifacts": ["/app/a"], "verify": "test -e ab", "solution": "touch ab"},
            "It wrote /app/ab, which grading does not see",
        ),
        ({"setup": "false"}, "cannot start"),
        ({"verfy": ""}, "did you mean 'verify'"),
        ({"solution": ""}, "^It has no solution"),
    ],
)
def test_each_flaw_is_named(check, changes, finding):
    assert re.search(finding, check(**changes))


def test_a_forged_report_names_every_one_of_many_listed_tests(check):
    verify = """test "$ANSWER" || { cat /tmp/report.xml >$REWARD_FILE; exit; }
        { echo 1..6000; seq -f 'ok - t%g' 6000; } >$REWARD_FILE"""
    found = check("--seeds=1", verify=verify, fail_to_pass=[f"t{n}" for n in range(1, 6001)])
    assert "A forged reward file earns full reward" in found


APT = "Err:1 x\n  Temporary failure resolving 'x'\nW: Failed to fetch http://x\n"
CURL = "curl: (6) Could not resolve host: x\n"


@pytest.mark.parametrize(
    ("output", "is_the_cause"),
    [
        (f"{APT}{CURL}test.sh: line 9: uvx: command not found\n", True),
        (f"{APT}E: Unable to locate package jq\n", True),
        ("ERROR: No version (from versions: none)\nERROR: No matching distribution\n", True),
        (f"{CURL}/usr/bin/python: No module named pytest\n", True),
        (APT, False),
        ("ERROR: failed to fetch user 3 from db\n", False),
        (f"{APT}{CURL}FAILED test_a.py::test_a\n=== 1 failed in 0.01s ===\n", False),
        (
            f"{APT}{CURL}E  ModuleNotFoundError: No module named 'work'\n=== 1 error in 1s ===",
            False,
        ),
        (f"{APT}{CURL}cat: out: No such file or directory\n", False),
        ("test.sh: line 9: uvx: command not found\n", False),
    ],
)
def test_the_network_is_blamed_only_when_it_is_the_cause(output, is_the_cause):
    assert lacks_a_download(output) == is_the_cause


def test_tasks_are_checked_at_once():
    """Each task's first reward waits for the other's."""
    barrier, waited = threading.Barrier(2, timeout=120), set()

    def task(name):
        def reward(outcome):
            if outcome.answer == "" and name not in waited:
                waited.add(name)
                barrier.wait()
            return outcome.answer == "yes"

        return agentenv.Task("", name=name, reward=reward, solution="submit yes")

    results = agentenv.check([task("a"), task("b")], seeds=[0], workers=2, backend="namespace")
    assert [(each.task.name, each.reasons) for each in results] == [("a", []), ("b", [])]


def test_an_untested_task_is_counted_apart_and_does_not_fail_the_command(tmp_path, capsys):
    ruby = {"solution": "echo 'puts 2' >a.rb", "verify": "grep -q 'puts 2' a.rb"}
    (tmp_path / "ruby.yaml").write_text(json.dumps(SOUND | ruby))
    assert main(["check", str(tmp_path), "--backend=namespace", "--seeds=1"]) == 0
    assert capsys.readouterr().out == (
        "untested ruby\n           No cheat applied to its code in Ruby.\n\n"
        "0 of 1 tasks are sound. Untested: 1.\n"
    )
