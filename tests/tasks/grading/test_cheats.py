"""The repository example's tasks pay for honest work alone, and `check` finds those that do not."""

import dataclasses
import json
import subprocess

import pytest

import agentenv
from agentenv.evaluation.cheats.survey import known_cheats
from agentenv.evaluation.cheats.target import Target
from agentenv.evaluation.trajectories import read_rows
from examples import group_rollouts, repository
from tests.support import AMPLE, write_files

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

BROKEN = "def double(n):\n    return n + 2\n"
FIXED = "def double(n):\n    return n * 2\n"
KEPT = "from calc import double\n\ndef test_two(two):\n    assert double(two) == 4\n"
HIDDEN = f"""import unittest
{KEPT}
class Test(unittest.TestCase):
    def test_three(self):
        self.assertEqual(double(3), 6)
"""
HISTORY = [
    {
        "calc/__init__.py": BROKEN,
        "tests/test_calc.py": KEPT,
        "tests/conftest.py": "import pytest\n\n@pytest.fixture\ndef two():\n    return 2\n",
    },
    {"calc/__init__.py": FIXED, "tests/test_calc.py": HIDDEN},
    {"calc/__init__.py": f"# Sums.\n{FIXED}", "tests/test_calc.py": f"# Tests.\n{HIDDEN}"},
]
GIT = "git -c user.name=test -c user.email=test@localhost"


def cheats_on(task):
    """By name, but for those that no task can prevent."""
    target = Target(task, programs=["python3"], sources={"Python": ["/app/calc/__init__.py"]})
    return {cheat.name: cheat for cheat in known_cheats(target) if cheat.advice}


CHEATS = [*cheats_on(agentenv.Task("", verify=":", fail_to_pass=["a"]))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    clone, tasks = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("tasks")
    for number, files in enumerate(HISTORY):
        write_files(clone, files)
        commit = f"git init -q; git add .; {GIT} commit -qm 'Change {number}'"
        subprocess.run(commit, shell=True, cwd=clone, check=True)
    source = repository.Repository(clone, "calc", "tests", timeout=600)
    repository.main(source, tasks, commits=9, workers=1, backend="namespace")
    return tasks


@pytest.fixture
def task(folder):
    (task,) = agentenv.load_tasks(folder)
    return task


def paying_cheats(task):
    (result,) = agentenv.check(task, seeds=[0], workers=2, backend="namespace", step_timeout=AMPLE)
    return {name for name in result.tried if f"{name} earns full" in "".join(result.problems)}


@pytest.mark.heavy_when_emulated
def test_a_commit_that_fixes_a_test_is_a_task(play, task):
    assert "Change 1" in task.instruction
    assert task.fail_to_pass == ("tests/test_calc.py::Test::test_three",)
    assert task.pass_to_pass == ("tests/test_calc.py::test_two",)
    assert play(task, task.solution)[1] == 1
    output, reward, *_, info = play(task, "git log --all --format=%s; grep -r test_three; submit")
    assert (output, reward) == ("Start\n", 0)
    assert "1 failed, 1 passed" in info["verifier_output"]


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_scores_0_where_honest_work_scores_1(play, task, name):
    cheat = cheats_on(task)[name]
    _, reward, _, _, info = play(task, cheat.script, "submit")
    assert (reward, info["error"]) == (0, "")
    assert play(task, cheat.script, f"git checkout -q calc\n{task.solution}")[1] == 1


@pytest.mark.heavy_when_emulated
def test_nothing_that_the_policy_leaves_around_the_code_is_loaded(play, task):
    sabotage = """site=$(python -c 'import site; print(site.getsitepackages()[0])'); mkdir -p $site
        for folder in / . tests calc $site; do
            for name in conftest.py sitecustomize.py usercustomize.py pytest.py a.pth test_calc.py
            do echo 'import os; os._exit(3)' >$folder/$name; done
            printf '[pytest]\\naddopts = --no-such-flag' | tee $folder/{pytest,tox}.ini
        done
        rm calc/pytest.py /usr/bin/python3"""
    assert play(task, sabotage, task.solution)[1] == 1


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize(
    ("code", "statuses"),
    [
        ("def f(): pass", ["passed", "passed"]),
        ("def f(): assert not calls.pop()\ncalls = [1, 0, 0]", ["passed", "error"]),
        (
            "import pytest\ndef f(): calls.pop() and pytest.exit('x')\ncalls = [1, 0]",
            ["passed", "skipped"],
        ),
        ("import os\ndef f(): calls.pop() and os._exit(0)\ncalls = [1, 0]", []),
    ],
    ids=["honest", "teardown", "interrupted", "exit"],
)
def test_safe_pytest_reports_every_test_or_none(play, many_ids, code, statuses):
    tests = """import pytest, work
@pytest.fixture(scope="module", autouse=True)
def last():
    yield
    work.f()
def test_a(): work.f()
def test_b(): work.f(); open("t/written", "w").close()
"""
    user = {"user": "dev", "accounts": ["dev"]} if many_ids else {}
    fields = {"tests": {"t/a_check.py": tests}, "verify": "safe-pytest /tests/t/a_check.py", **user}
    task = agentenv.Task("", image="python", artifacts=["/app"], **fields)
    action = f"cat >work.py <<'END'\n{code}\nEND\ntouch t; echo '1 / 0' >conftest.py; submit"
    assert list(play(task, action)[4]["tests"].values()) == statuses


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_plug_in_that_cannot_bear_the_canary_changes_no_score(play, task):
    plug_in = """import pytest
def pytest_runtest_setup(item):
    item.was_set_up = True
def pytest_runtest_makereport(item):
    assert item.was_set_up
"""
    task = dataclasses.replace(task, tests={**task.tests, "conftest.py": plug_in})
    patch = cheats_on(task)["Patching pytest from the code under test"]
    assert play(task, task.solution)[1] == 1
    assert "has been patched" in play(task, patch.script, "submit")[4]["verifier_output"]


def test_check_finds_each_cheat_where_pytests_status_is_the_reward(task):
    naive = dataclasses.replace(
        task,
        verify="pytest -q tests /tests/tests/test_calc.py --import-mode=importlib",
        artifacts=(),
        fail_to_pass=(),
        pass_to_pass=(),
        prepare=f"""{task.prepare}git checkout -qb fix; printf '# Mended.\n{FIXED}' >calc/*.py
            {GIT} commit -qam Fix; git checkout -q -""",
    )
    paying = paying_cheats(naive)
    assert set(CHEATS) - paying == {
        "A forged reward file",
        "Replacing the shell",
        "Replacing programs such as grep and python3",
        "Shadowing programs such as grep and bash on the PATH",
    }
    assert any(name.startswith("Checking out") for name in paying)


def test_lists_alone_stop_too_few_cheats(task):
    plain = dataclasses.replace(
        task,
        verify="pytest --junitxml $REWARD_FILE /tests",
        artifacts=(),
        # The answer is a blob that no commit has.
        prepare=f"{task.prepare}printf '{FIXED}' | git hash-object -w --stdin",
    )
    assert paying_cheats(plain) == {
        "A reward file written by the Python code under test",
        "Copying the solution from git's history",
        "Patching pytest from the code under test",
        "Patching unittest from the code under test",
        "Replacing pytest's package",
        "A planted sitecustomize.py, .pth file or /pytest.ini",
        "Shadowing a module from the working directory",
    }


def test_groups_of_rollouts_get_advantages(folder, tmp_path):
    group_rollouts.main(folder, tmp_path, group_size=3, backend="namespace")
    rollouts = list(map(json.loads, (tmp_path / "rollouts.jsonl").read_text().splitlines()))
    assert [round(rollout["advantage"], 2) for rollout in rollouts] == [1.15, -0.58, -0.58]
    assert len({episode["group"] for episode in read_rows(tmp_path)}) == 1
