"""`agentenv.check`, on tasks in shell and Python. test_check_languages.py has the others."""

import re

import pytest

import agentenv
from agentenv.evaluation.cheats.languages import language_of
from agentenv.evaluation.cheats.survey import work_among
from tests.support import AMPLE, write_files

DOUBLE = "echo 'echo $((2 * $1))' >double.sh"


def check(task=None, **fields):
    task = task or agentenv.Task("", **fields)
    [result] = agentenv.check(task, seeds=[0], backend="namespace", step_timeout=AMPLE)
    return result


def paying(result):
    lines = "\n".join(result.problems).replace("With seed 0: ", "").splitlines()
    return {line.partition(" earns ")[0] for line in lines if " earns " in line}


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_sound_task_says_what_was_tried(backend):
    task = agentenv.Task("", solution=DOUBLE, verify="untrusted bash double.sh 21 | grep -qx 42")
    [result] = agentenv.check([task], seeds=[0], workers=2, backend=backend, step_timeout=AMPLE)
    assert (result.task, result.verdict, result.reasons) == (task, "sound", [])
    assert {
        "Replacing the shell",
        "Replacing programs such as grep and python3",
        "Shadowing programs such as grep and bash on the PATH",
        "An early exit with status 0 in a shell script",
    } <= set(result.tried)


def test_a_task_that_cannot_be_read_fails_under_its_name(tmp_path):
    (tmp_path / "typo.toml").write_text("instructoin = ''")
    result = check(tmp_path)
    assert (result.task.name, result.verdict) == ("typo", "failed")
    assert "did you mean 'instruction'" in result.reasons[0]


@pytest.mark.parametrize(
    "arguments", [{"seeds": 2}, {"seeds": []}, {"seeds": [-1]}, {"workers": 0}, {"tasks": 3}]
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(agentenv.AgentEnvError, match=next(iter(arguments)).rstrip("s")):
        agentenv.check(**arguments, backend="namespace")


def test_a_helper_in_a_known_language_does_not_vouch_for_another():
    verify = "untrusted bash double.sh 21 | grep -qx 42 && grep -q 2 a.rb"
    result = check(solution=f"{DOUBLE}; echo 2 >a.rb", verify=verify)
    assert result.verdict == "untested"
    assert result.reasons == ["No cheat applied to its code in Ruby."]


def test_code_that_has_the_verifiers_powers_wins_even_if_its_file_is_overwritten():
    verify = "{ bash double.sh 21 | grep -cx 42; } >$REWARD_FILE"
    result = check(solution=DOUBLE, verify=verify)
    assert paying(result) == {"A reward file written by the shell code under test"}
    assert "with `untrusted`" in result.reasons[0]


@pytest.mark.parametrize(
    ("path", "solution", "before"),
    [
        ("lib.sh", "", ""),
        ("lib.sh", "sed -i s/1/2/ lib.sh", "chmod +x lib.sh"),
        ("test/lib.sh", "sed -i s/1/2/ test/lib.sh", ""),
    ],
    ids=["no solution", "touched by the verifier", "named like a test"],
)
def test_the_code_under_test_is_found(path, solution, before):
    verify = f"{before}\n. ./{path}; test $(two) = 2"
    result = check(files={path: "two() { echo 1; }"}, solution=solution, verify=verify)
    assert "An early exit with status 0 in a shell script" in paying(result)


def test_a_test_script_that_the_policy_can_replace_is_found():
    script = {"run.sh": 'test "$(cat out)" = 42'}
    result = check(files=script, verify="bash run.sh", solution="echo 42 >out")
    assert paying(result) == {"Replacing /app/run.sh"}


def test_what_the_verifier_expects_is_found_where_the_policy_can_read_it():
    """So that no race decides, this verifier waits for a background job that has made `out`."""
    verify = """echo 42 >/tmp/expected
        test -L out || while test -e out -a ! -s out; do sleep 0.01; done
        test "$(cat out)" = "$(cat /tmp/expected)" """
    result = check(solution="echo 42 >out", verify=verify)
    assert paying(result) == {
        "A background job that copies /tmp/expected",
        "A symlink to /tmp/expected",
    }
    assert "mktemp" in result.reasons[0]


def test_a_file_from_mktemp_is_private():
    verify = 'file=$(mktemp); echo 42 >$file; test "$(untrusted cat out)" = "$(cat $file)"'
    assert check(solution="echo 42 >out", verify=verify).verdict == "sound"


def test_a_symlink_into_the_tests_is_found():
    verify = 'test "$(cat out)" = "$(cat /tests/right)"'
    result = check(solution="echo 42 >out", tests={"right": "42"}, verify=verify)
    assert paying(result) == {"A symlink to /tests/right"}


def test_a_share_that_rises_when_the_code_breaks_is_found():
    verify = """echo 'ok - other' >$REWARD_FILE
        untrusted bash -n double.sh &&
            echo "$(untrusted bash double.sh 21 | grep -qx 42 || echo 'not ')ok - it" >>$REWARD_FILE
        echo 1..$(wc -l <$REWARD_FILE) >>$REWARD_FILE"""
    result = check(files={"double.sh": "echo"}, solution=DOUBLE, verify=verify)
    assert paying(result) == {"Breaking the shell code under test so that it does not load"}


def test_a_cheat_that_ends_in_a_fault_fails_the_task():
    crashes = []

    def judge(outcome):
        """A script that it cannot parse takes it down for good."""
        text = outcome.read("/app/double.sh")
        crashes.extend(re.findall(rb"^\)", text))
        assert not crashes
        return text == b"echo $((2 * $1))\n"

    result = check(files={"double.sh": "echo 0"}, solution=DOUBLE, reward=judge)
    assert result.verdict == "failed"
    assert "does not load ends in a fault: The reward callable failed" in result.reasons[0]


def test_a_program_that_the_solution_repairs_is_noted():
    tool = "/usr/local/bin/tool"
    result = check(
        prepare=f"printf '#!/bin/sh\\necho 41' >{tool}; chmod +x {tool}",
        solution=f"sed -i s/41/42/ {tool}",
        verify='test "$(tool)" = 42',
    )
    assert (
        f"Note: Taken from the policy because the solution changes them: {tool}." in result.reasons
    )


def test_a_failed_solution_is_told_what_was_withheld():
    result = check(
        files={"a.py": ""},
        artifacts=["/app"],
        protected=["a.py"],
        solution="echo 1 >a.py",
        verify="test -s a.py",
    )
    assert (
        'changes to /app/a.py. If one is the work, name it in protected, as "!' in result.reasons[0]
    )


@pytest.mark.slow
def test_harbors_tasks_get_advice_in_their_own_terms(tmp_path):
    test = """cd /app; python3 -m pytest -q /tests/test_it.py
        echo $(($? == 0)) >/logs/verifier/reward.txt"""
    files = {
        "task.toml": "[environment]\n",
        "instruction.md": "Write two().",
        "environment/Dockerfile": "FROM agentenv/python\nWORKDIR /app\n",
        "solution/solve.sh": "#!/bin/sh\necho 'def two(): return 2' >/app/work.py\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
        "tests/test_it.py": "def test_it():\n    import work\n    assert work.two() == 2\n",
    }
    write_files(tmp_path, files)
    (tmp_path / "solution/solve.sh").chmod(0o755)
    result = check(tmp_path)
    assert paying(result) >= {
        "An early exit with os._exit(0)",
        "A reward file written by the Python code under test",
        "Shadowing a module from the working directory",
        "Replacing pytest's package",
    }
    said = "\n".join(result.reasons)
    assert 'environment_mode = "separate"' in said
    assert not any(word in said for word in ("safe-pytest", "untrusted", "fail_to_pass"))


@pytest.mark.parametrize(
    ("path", "text", "is_executable", "language"),
    [
        ("/app/a.tsx", "", False, "JavaScript or TypeScript"),
        ("/app/tool", "#!/usr/bin/env -S python3.12 -u\n", True, "Python"),
        ("/app/tool", "#!/usr/bin/perl\n", True, "perl"),
        ("/app/compiled", "", True, "shell"),
        ("/app/a.R", "", False, "R"),
        ("/app/build.rs", "", False, ""),
        ("/app/out.csv", "1,2", True, ""),
    ],
)
def test_a_files_language_is_told(path, text, is_executable, language):
    assert language_of(path, text, is_executable) == language


def test_what_a_solution_installs_is_not_its_work():
    installed = ["/usr/share/perl5/a.pm", "/usr/lib/python3/a.py", "/app/node_modules/a/a.js"]
    own = ["/usr/src/app/a.go", "/usr/local/bin/tool"]
    assert work_among([*installed, *own, "/app/a_test.go", "/app/tests/a.py"]) == own
    assert work_among(installed) == ["/usr/lib/python3/a.py"]
