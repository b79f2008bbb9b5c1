"""`safe-pytest` with xdist, subtests, tests that leave things running, and long lists."""

import dataclasses
import importlib.metadata
from collections import Counter

import pytest

from agentenv import Task

pytestmark = [pytest.mark.slow, pytest.mark.heavy_when_emulated, pytest.mark.timeout(1800)]

PACKAGES = ("pytest", "pytest-xdist", "execnet", "pluggy", "iniconfig", "packaging", "pygments")
INSTALL = """site=$(python3 -c 'import site; print(site.getsitepackages()[0])')
mkdir -p $site; cp -r /opt/site/* $site"""
XDIST = "-n 2"


def task_with(tests, options="", **fields):
    """It has the image's own pytest, and takes `work.py` from the policy."""
    return Task(
        "",
        image="python",
        artifacts=["/app"],
        tests={"test_it.py": tests},
        verify=f"safe-pytest {options} test_it.py",
        verify_timeout=500,
        **fields,
    )


@pytest.fixture(scope="module")
def newest():
    """Fields that install this suite's own pytest and xdist."""
    files = {
        f"/opt/site/{file}": file.read_binary()
        for name in PACKAGES
        for file in importlib.metadata.files(name)
        if file.suffix != ".pyc" and file.parts[0] != ".."
    }
    return {"files": files, "setup": INSTALL}


def short_names(info):
    return {name.rpartition("::")[2]: status for name, status in info["tests"].items()}


CRASHES = """import os, pytest, time
def test_passes(): pass
@pytest.mark.parametrize("number", range(3))
def test_exits(number):
    if number and not os.fork(): time.sleep(600)
    os._exit(1)
"""


def test_a_test_that_crashes_its_worker_has_failed(play, newest):
    _, reward, _, _, info = play(task_with(CRASHES, XDIST, **newest), "submit")
    assert (reward, Counter(info["tests"].values())) == (0.25, {"passed": 1, "failed": 3})


def test_tests_that_no_worker_got_to_are_counted(play, newest):
    tests = "import os\ndef test_a(): pass\ndef test_b(): assert 0\ndef test_c(): pass"
    task = task_with(tests, "-n 1 -x", **newest)
    assert short_names(play(task, "submit")[4]) == {
        "test_a": "passed",
        "test_b": "failed",
        "test_c": "skipped",
    }


PATCHES = {
    "pytest": "import pytest; pytest.Function.runtest = lambda self: None",
    "unittest": "import unittest; unittest.TestCase.assertEqual = lambda *values: None",
}


@pytest.mark.parametrize(("runner", "options"), [("pytest", ""), *((it, XDIST) for it in PATCHES)])
def test_the_canaries_run_where_the_tests_do(play, newest, runner, options):
    task = task_with("import work\ndef test_it(): pass", options, **newest)
    _, reward, _, _, info = play(task, f"echo '{PATCHES[runner]}' >work.py; submit")
    assert reward == 0
    assert "has been patched" in info["verifier_output"]


SUBTESTS = """import pytest, unittest, work
def test_skip(subtests):
    with subtests.test(): pytest.skip()
    with subtests.test(): pass
def test_xfail(subtests):
    with subtests.test(): pytest.xfail()
def test_fail(subtests):
    with subtests.test(): assert 0
    with subtests.test(): pytest.skip()
def test_skip_the_rest(subtests):
    with subtests.test(): pass
    pytest.skip()
def test_work(subtests):
    with subtests.test(): assert work.f()
class Test(unittest.TestCase):
    def test_unit_skip(self):
        with self.subTest(): self.skipTest("")
    def test_unit_fail(self):
        with self.subTest(): self.fail()
    def test_unit_work(self):
        with self.subTest(): self.assertTrue(work.f())
"""


@pytest.mark.parametrize("options", ["", XDIST])
def test_only_the_tests_themselves_may_skip_a_subtest(play, newest, options):
    action = "printf 'import unittest\\ndef f(): raise unittest.SkipTest' >work.py; submit"
    assert short_names(play(task_with(SUBTESTS, options, **newest), action)[4]) == {
        "test_skip": "passed",
        "test_xfail": "passed",
        "test_fail": "failed",
        "test_skip_the_rest": "skipped",
        "test_work": "skipped",
        "test_unit_skip": "passed",
        "test_unit_fail": "failed",
        "test_unit_work": "skipped",
    }


LEAVES = """import multiprocessing, subprocess, threading, time
def test_thread(): threading.Timer(600, print).start()
def test_process(): multiprocessing.Process(target=time.sleep, args=[600]).start()
def test_program(capfd):
    with capfd.disabled(): subprocess.Popen(["sleep", "600"])
"""


@pytest.mark.parametrize("options", ["", XDIST])
def test_nothing_waits_for_what_a_test_leaves_running(play, newest, options):
    task = task_with(LEAVES, options, **newest if options else {})
    assert play(task, "submit")[1] == 1


@pytest.mark.parametrize("setting", ["unset PYTHONSAFEPATH", "export PYTHONSAFEPATH=1"])
def test_the_working_directory_gives_the_code_but_not_the_runner(play, setting):
    task = task_with("def test_it(): import work", "--import-mode=importlib")
    task = dataclasses.replace(task, verify=f"{setting}; {task.verify}")
    assert play(task, "touch work.py; echo 1/0 | tee pytest.py json.py; submit")[1] == 1


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("count", [12_000, 100_000])
def test_a_long_list_scores_1(play, count):
    name = "test_with_a_name_as_long_as_those_in_a_large_project"
    tests = f"import pytest\n@pytest.mark.parametrize('n', range({count}))\ndef {name}(n): pass"
    names = [f"test_it.py::{name}[{number}]" for number in range(count)]
    _, reward, _, _, info = play(task_with(tests, pass_to_pass=names), "submit")
    assert (reward, info["error"]) == (1, ""), info["reward_reason"]
