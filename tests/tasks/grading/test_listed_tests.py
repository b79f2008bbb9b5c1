"""`fail_to_pass` and `pass_to_pass`: how they are matched, and what each ending scores."""

import json
import shlex

import pytest

import agentenv
from agentenv import Task
from agentenv.tasks.grading.listed_tests import statuses
from agentenv.tasks.grading.reports import read_reward_file
from tests.support import BRIEFLY

JUNIT = """<testsuite>
    <testcase classname="t.test_m" name="test_a"/>
    <testcase classname="t.test_m.TestC" name="test_p[x/y.py::z]"/>
    <testcase classname="t.test_m" name="test_twice"/>
    <testcase classname="t.test_m" name="test_twice"><error/></testcase>
    <testcase classname="t.test_n" name="test_a"><skipped type="pytest.xfail"/></testcase>
    <testcase classname="Suite" name="Off" status="notrun"/>
</testsuite>"""
CTRF = json.dumps(
    {
        "results": {
            "summary": {"tests": 2, "passed": 1},
            "tests": [{"name": "m.py::a", "status": "passed"}, {"name": "b", "status": "pending"}],
        }
    }
)
TAP = "1..4\nok 1 - adds up\nnot ok 2 divides # TODO\nok 3 - rounds # skip no time\nok 4\r\n"


@pytest.mark.parametrize(
    ("report", "name", "status"),
    [
        (JUNIT, "t/test_m.py::test_a", "passed"),
        (JUNIT, "t.test_m.test_a", "passed"),
        (JUNIT, "t.test_m::test_a", "passed"),
        (JUNIT, "t/test_m.py::TestC::test_p[x/y.py::z]", "passed"),
        (JUNIT, "test_p[x/y.py::z]", "passed"),
        (JUNIT, "t/test_m.py::TestC::test_p", "missing"),
        (JUNIT, "test_m.py::test_a", "missing"),
        (JUNIT, "t/test_m.py::test_twice", "error"),
        (JUNIT, "test_a", "skipped"),
        (JUNIT, "Suite.Off", "skipped"),
        (CTRF, "m.py::a", "passed"),
        (CTRF, "b", "skipped"),
        (TAP, "adds up", "passed"),
        (TAP, "divides", "skipped"),
        (TAP, "rounds", "skipped"),
        (TAP, "4", "passed"),
    ],
    ids=lambda value: value[:40].partition("\n")[0],
)
def test_a_test_is_found_by_its_node_id_or_the_reports_own_name(report, name, status):
    assert statuses(read_reward_file(report.encode()).cases, [name])[name] == status


def junit(**children):
    cases = "".join(
        f'<testcase classname="m" name="{k}">{v}</testcase>' for k, v in children.items()
    )
    return f"echo {shlex.quote(f'<testsuite>{cases}</testsuite>')} >$REWARD_FILE"


def listed(verify, **fields):
    return Task("", verify=verify, fail_to_pass=["m.py::f"], pass_to_pass=["m.py::p"], **fields)


def test_tests_that_are_not_listed_do_not_count(play):
    task = listed(f"{junit(f='', p='', other='<failure/>')}; echo said; exit 1", step_penalty=0.25)
    _, reward, _, _, info = play(task, "submit")
    assert (reward, info["success"], info["verifier_output"]) == (0.75, True, "said\n")
    assert info["tests"] == {"m.py::f": "passed", "m.py::p": "passed", "m.other": "failed"}
    assert info["reward_reason"] == (
        "Every listed test passed: 1 fail_to_pass and 1 pass_to_pass. Penalties took 0.25."
    )


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize(
    ("verify", "reason"),
    [
        (junit(f="<failure/>", p=""), "1 of 1 fail_to_pass tests did not pass: m.py::f (failed)."),
        (junit(f="", p="<skipped/>"), "1 of 1 pass_to_pass tests did not pass: m.py::p (skipped)."),
        (junit(p=""), "m.py::f (missing)"),
        (junit(), "m.py::f (missing)"),
        ("true", "exited with status 0, with no finished report"),
        ("exit 200", "exited with status 200, with no finished report"),
        (f"{junit(f='', p='')}; kill -9 $$", "died of signal 9"),
        ("sleep 999", "timed out"),
        ("echo 1 >$REWARD_FILE", "wrote a score, and not a report"),
        ("""echo '{"reward": 1}' >$REWARD_FILE""", "wrote a score, and not a report"),
        ("echo '<testsuite' >$REWARD_FILE", "cannot be read: it is malformed"),
        ("safe-pytest", "status 127"),
    ],
    ids=lambda value: value[:24],
)
def test_whatever_the_policy_can_cause_is_a_plain_zero(play, verify, reason):
    task = listed(verify, verify_timeout=BRIEFLY if "sleep" in verify else 60)
    _, reward, terminated, _, info = play(task, "submit")
    assert (reward, terminated, info["failure_reason"], info["error"]) == (0, True, "incorrect", "")
    assert reason in info["reward_reason"]


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_reward_callable_sees_each_test(play):
    task = listed(
        junit(f="", p="<error/>"), reward=lambda it: (it.tests["m.py::f"] == "passed") / 2
    )
    _, reward, _, _, info = play(task, "submit")
    assert (reward, info["tests"]["m.py::p"]) == (0.5, "error")
    assert info["reward_reason"].endswith("(error). The reward callable returned 0.5.")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"fail_to_pass": '["a"]'}, "must be a list of strings"),
        ({"fail_to_pass": [" "]}, "empty name"),
        ({"fail_to_pass": ["a"], "pass_to_pass": ["a"]}, "'a' is in both"),
        ({"fail_to_pass": ["a"], "verify": ""}, "need a verify script"),
        ({"fail_to_pass": ["a"], "weights": {"a": 1}}, "no parts"),
        ({"pass_to_pass": map(str, range(100_001))}, "more than 100,000 tests"),
    ],
)
def test_lists_that_cannot_work_are_refused(fields, complaint):
    with pytest.raises(agentenv.AgentEnvError, match=complaint):
        Task("", **{"verify": "true"} | fields)


def test_artifacts_are_graded_on_a_new_start_without_the_policys_test_harness(play):
    task = listed(
        f"""find . -type f | sort | while read -r file; do echo $file $(<$file); done
        test "$ANSWER" = done && {junit(f="", p="")}""",
        files=dict.fromkeys(
            [
                "README",
                "src/same",
                "src/edited.py",
                "src/gone",
                "src/conftest.py",
                "src/sub/tests/data",
                "src/sub/code",
                "src/__pycache__/edited.pyc",
                "named/setup.cfg",
            ],
            "old",
        ),
        setup="echo $AGENTENV_SEED >seed",
        artifacts=["/app/src", "/app/named/setup.cfg"],
    )
    action = """rm -r seed src/gone src/sub; mkdir -p src/new/{tests,x.dist-info}
        echo new | tee README named/setup.cfg src/{edited.py,conftest.py,a.pth,sitecustomize.py} \\
            src/new/{code,conftest.py,pytest.ini,test_a.py,tests/b,x.dist-info/c}; submit done"""
    _, reward, _, _, info = play(task, action, seed=7)
    assert reward == 1
    assert info["verifier_output"].splitlines() == [
        "./README old",
        "./named/setup.cfg new",
        "./seed 7",
        "./src/conftest.py old",
        "./src/edited.py new",
        "./src/new/code new",
        "./src/same old",
        "./src/sub/tests/data old",
    ]


@pytest.mark.parametrize("backend", ["namespace"])
def test_the_tasks_own_links_environments_and_listed_files_stay(play):
    task = Task(
        "",
        setup="mkdir -p pkg env/bin test; ln -s /etc/passwd pkg/link; ln -s /etc/group pkg/moved\n"
        "echo old | tee env/pyvenv.cfg env/bin/python test/data pkg/checks.py pkg/doc.py",
        artifacts=["/app"],
        verify="readlink pkg/link pkg/moved; cat env/bin/python test/data pkg/*.py; ls pkg",
        fail_to_pass=["pkg/checks.py::check_a", "pkg/doc.py::pkg.doc.f"],
    )
    action = """ln -sf /tests pkg/moved; mkdir pkg/checks; truncate -s 2G test/big
        echo new | tee env/bin/python test/data pkg/checks.py pkg/doc.py; submit"""
    said = play(task, action)[4]["verifier_output"].split()
    assert said == ["/etc/passwd", "old", "old", "old", "new", "checks.py", "doc.py", "link"]


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize(
    "action", ["truncate -s 2G big", "mkdir -p $(printf 'd/%.0s' {1..300})"], ids=["big", "deep"]
)
def test_artifacts_that_cannot_be_copied_are_a_plain_zero(play, action):
    task = listed(junit(f="", p=""), artifacts=["/app"])
    _, reward, _, _, info = play(task, f"{action}; submit")
    assert (reward, info["error"], info["reward_reason"][:13]) == (0, "", "The artifacts")
    assert play(task, "submit")[1] == 1
