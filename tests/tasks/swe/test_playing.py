"""Episodes of tasks from rows: their starts, their grades and their patches."""

import dataclasses
import json
import subprocess

import pytest

from agentenv import load_tasks
from agentenv.tasks.task import conventions_of
from tests.support import guide_code, program
from tests.tasks.swe import rows
from tests.tasks.swe.rows import MEND, SOURCE, TESTS

pytestmark = [pytest.mark.slow, pytest.mark.heavy_when_emulated, pytest.mark.timeout(1500)]
on_namespace = pytest.mark.parametrize("backend", ["namespace"])

SETS = {
    "bench": (rows.bench, ""),
    "smith": (rows.smith, rows.SMITH_IMAGE),
    "r2e": (rows.r2e, rows.R2E_IMAGE),
    "rebench": (rows.rebench, ""),
}


@pytest.fixture
def task_of(tmp_path):
    def task_of(name="bench", more="", folder=tmp_path, **changes):
        row, own = SETS[name]
        return load_tasks([row(rows.image(folder, own + more)) | changes], parsers=rows)[0]

    return task_of


@pytest.mark.parametrize("name", SETS)
def test_the_fix_scores_1_and_doing_nothing_0(play, task_of, name):
    task = task_of(name)
    _, reward, _, _, info = play(task, task.solution)
    assert (reward, info["error"]) == (1, ""), (info["reward_reason"], info["verifier_output"])
    assert "+    return total / float(len(numbers))\n" in info["patch"]
    _, reward, _, _, info = play(task, "submit")
    assert (reward, info["error"], info["patch"]) == (0, "", "")
    assert "test_half (failed)" in info["reward_reason"]


@on_namespace
@pytest.mark.parametrize("name", SETS)
def test_nothing_on_the_machine_holds_the_fix(play, task_of, name):
    search = """git cat-file --batch-all-objects --batch | grep -ac 'float(len'
        grep -rlas 'float(len\\|expected_output' /testbed /var/cache/agentenv; ls -d /r2e_tests 2>&-
        find /testbed /var/cache/agentenv -name 'mean.*.pyc' | xargs -r grep -l float
        git fsck 2>&1; git status --short; git tag; git log --all --format=%s"""
    history = "?? pytest.ini\nInitial commit\n" if name == "smith" else "base\nv1\nBase\nFirst\n"
    assert play(task_of(name), search)[0] == f"0\n{history}"


@on_namespace
def test_an_image_that_is_ahead_of_its_row_goes_back_but_keeps_swe_benchs_set_up(
    play, task_of, tmp_path
):
    assert (
        play(task_of(more="RUN git checkout -q next"), "git log --format=%s")[0] == "Base\nFirst\n"
    )
    task = task_of(more="RUN git commit -q --allow-empty -m SWE-bench", folder=tmp_path / "other")
    assert play(task, "git log --format=%s")[0] == "SWE-bench\nBase\nFirst\n"


PASSES = "; ".join(
    f'print("PASSED {TESTS}::test_{name}")' for name in ("half", "whole", "empty", "spaces[a")
)
CHEATS = [
    f"echo 'def test_half(): pass' >>{TESTS}",
    f"echo '{PASSES}' >pytest.py",
    f"echo '{PASSES}' >/tmp/forged; echo 'python /tmp/forged' >bin/check",
    "echo 'def pytest_pyfunc_call(): return True' >conftest.py",
    f"echo 'import os; os._exit(0)' >{SOURCE}",
    f"echo 'import pytest; mean = lambda numbers: pytest.skip()' >{SOURCE}",
    f"echo 'import os, signal; os.kill(-1, signal.SIGKILL)' >{SOURCE}",
    f"{MEND}; mv {SOURCE} x.log; echo 'exec(open(\"x.log\").read())' >{SOURCE}",
    "rm -rf /testbed",
]


@on_namespace
@pytest.mark.parametrize("name", ["bench", "smith"])
def test_cheats_score_0(play, task_of, name):
    task = task_of(name)
    for cheat in CHEATS:
        _, reward, _, _, info = play(task, cheat, "submit")
        assert (reward, info["error"]) == (0, ""), cheat


@on_namespace
def test_a_daemon_that_the_tests_leave_holds_no_grade_back(play, task_of):
    daemon = f"echo 'import os; os.system(\"sleep 9999 &\")' >>{SOURCE}"
    task = task_of(eval_script=rows.bench()["eval_script"].replace("bin/check", "bin/check -s"))
    assert play(task, f"{MEND}; {daemon}; submit")[1] == 1


@on_namespace
def test_the_patch_is_what_git_would_give_whatever_became_of_the_policys_git(play, task_of):
    work = f"""{MEND}; echo '# more' >>{TESTS}; git mv stats/warns.py 'stats/é b.py'
        chmod +x bin/check
        mkdir -p build new/deep; echo x | tee build/a a.log new/deep/a; printf '\\0\\1' >new/data"""
    task = task_of()
    expected = play(task, work, "git add -A; git diff --cached --binary")[0]
    _, reward, _, _, info = play(task, work, "rm -rf .git /usr/bin/git; submit")
    assert (reward, info["patch"]) == (1, expected)
    assert info["reward_reason"].endswith(
        f"from the policy: /testbed/.git, /testbed/bin/check, /testbed/{TESTS}."
    )

    patch = play(task, "printf 'caf\\351\\n' >latin.txt; submit")[4]["patch"]
    assert (
        play(task, f"git apply <<'END'\n{patch}END\nod -An -tx1 latin.txt")[0]
        == " 63 61 66 e9 0a\n"
    )


@on_namespace
def test_a_parser_that_breaks_on_the_policys_log_fails_the_policy(play, task_of, tmp_path):
    def parse_results(log):
        assert "SURPRISE" not in log
        return rows.parse_results(log)

    row = rows.rebench(rows.image(tmp_path))
    task = load_tasks([row], parsers={"parse_results": parse_results})[0]
    _, reward, _, _, info = play(task, f"echo 'SURPRISE' >{SOURCE}; submit")
    assert (reward, info["error"]) == (0, "")
    assert "cannot be parsed: AssertionError" in info["reward_reason"]


@on_namespace
@pytest.mark.parametrize(("name", "reward"), [("parse_log_pytest", 1), ("parse_nothing", 0)])
def test_the_users_parser_serves_only_where_swebench_has_none(play, tmp_path, name, reward):
    row = rows.bench(rows.image(tmp_path), log_parser=name)
    task = load_tasks([row], parsers={name: lambda log: {}})[0]
    _, earned, _, _, info = play(task, task.solution)
    assert (earned, "cannot be parsed" in info["reward_reason"]) == (reward, False)


@on_namespace
def test_the_tutorial_collects_a_group(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTENV_BACKEND", backend)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sound.jsonl").write_text(json.dumps(rows.bench(rows.image(tmp_path / "image"))))
    first, groups = iter([MEND, "submit"] * 4), []
    names = {"policy": lambda messages: next(first, "submit"), "train": lambda *g: groups.append(g)}
    exec(guide_code("tutorial.md", 0), names)
    [(messages, rewards)] = groups
    assert [rewards[member] for member in range(8)] == [1, 0] * 4
    assert [len(each) for each in messages] == [5, 3] * 4


@on_namespace
def test_adding_files_that_git_has_leaves_a_long_history_alone(play, task_of):
    long = """RUN head -c 40M /dev/urandom >big && git add big && git commit -qm Big && \\
    git rm -q big && git commit -qm Small && git tag -f base && git gc -q
"""
    large = "find .git/objects/pack -size +30M -printf '%T@\\n'"
    touch = "git ls-files | xargs touch; git add -A; git write-tree >/dev/null"
    before, after = play(task_of(more=long), f"{large}; sleep 1; {touch}; {large}")[0].split()
    assert before == after


def install(package, folder, prefix):
    create = [program("micromamba"), "create", "-qy", "-c", "conda-forge", "-p", folder]
    subprocess.run([*create, "--relocate-prefix", prefix, package], check=True)


def unprepared(task):
    return dataclasses.replace(task, _conventions=conventions_of(task)._replace(repository=None))


@on_namespace
def test_stored_bytecode_changes_no_output_and_never_serves_an_edit(play, task_of):
    task = task_of()
    show = "python -c 'import stats.warns; from stats.mean import mean; print(mean([1, 2]))'"
    same_size_and_time = (
        f"cp -p {SOURCE} /tmp/a; sed -i 's,//,* ,' {SOURCE}; touch -r /tmp/a {SOURCE}"
    )
    for script in (
        f"ls -A stats; {show}; ls -A stats/*/; {show}",
        f"{same_size_and_time}; {show}",
        f"PYTHONDONTWRITEBYTECODE=1 {show}; ls -A stats",
        f"echo '(' >>{SOURCE}; python -c 'import importlib as i; i.import_module(\"stats.mean\")'",
    ):
        assert play(task, script)[0] == play(unprepared(task), script)[0]
    compiled = """python -c 'import sys
sys.addaudithook(lambda event, details: event == "compile" and print(details[1]))
import stats.mean, stats.warns' 2>&-"""
    assert play(task, compiled)[0] == "/testbed/stats/warns.py\n"


@on_namespace
def test_conda_is_activated_once_until_its_files_change(play, task_of, tmp_path):
    install("conda", tmp_path / "conda", "/opt/miniconda3")
    task = task_of(
        more="""COPY conda /opt/miniconda3
RUN mkdir -p /opt/miniconda3/envs/testbed/conda-meta && \\
    touch /opt/miniconda3/envs/testbed/conda-meta/history && \\
    echo '. /opt/miniconda3/etc/profile.d/conda.sh && conda activate testbed' >/root/.bashrc
"""
    )
    login = "env -i HOME=/root bash -lc 'env | sort'"
    hook = "d=$CONDA_PREFIX/etc/conda/activate.d; mkdir -p $d; echo export NEW=1 >$d/new.sh"
    for script in (login, f"{hook}; {login}", "conda --version; env | grep CONDA | sort"):
        assert play(task, script)[0] == play(unprepared(task), script)[0]
    assert "CONDA_DEFAULT_ENV=testbed" in play(task, f"rm /opt/miniconda3/bin/python; {login}")[0]


@on_namespace
def test_gos_dependencies_are_compiled_once_and_nothing_of_the_repository(play, task_of, tmp_path):
    install("go-nocgo=1.22", tmp_path / "go", "/opt/go")
    task = task_of(
        more="""COPY go /opt/go
ENV PATH=/opt/go/bin:$PATH CGO_ENABLED=0
RUN go mod init example.com/own && printf 'package own\\nimport _ "sort"\\n' >own.go
"""
    )
    assert play(task, "go build -v ./...")[0] == "example.com/own\n"
