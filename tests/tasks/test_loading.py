"""Task files, as people save them."""

import copy
import os
import pickle

import pytest

import agentenv
from agentenv import Task
from agentenv.tasks import loading
from agentenv.tasks.digest import digest_of
from tests.support import eventually, write_files

TOML = (
    """\
instruction = "Écris 4."
tags = ["easy"]
setup = """
    + '"""'
    + """
cd /app
touch start
"""
    + '"""'
    + """
verify = "/tests/check.sh"
solution = { from = "my solution.sh" }
tests = { from = "tests" }

[limits]
mem_limit = "256MiB"

[files]
"a b.txt" = "text"
"""
)
YAML = """\
instruction: Écris 4.
tags: [easy]
setup: |
  cd /app
  touch start
verify: /tests/check.sh
solution: {from: my solution.sh}
tests: {from: tests}
limits: {mem_size_mib: 256}
files: {a b.txt: text}
"""
SCRIPTS = {
    "my solution.sh": "echo 4 >out\nsubmit\n",
    "tests/check.sh": '#!/bin/sh\ntest "$(cat out)" = 4\n',
}
SAVINGS = {
    "clean": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize(
    ("name", "text"), [("task.toml", TOML), ("task.yaml", YAML)], ids=["toml", "yaml"]
)
def test_every_way_of_saving_gives_the_same_task(tmp_path, save, name, text):
    folder = write_files(
        tmp_path / "my tâche", {path: save(each) for path, each in {name: text, **SCRIPTS}.items()}
    )
    [task] = agentenv.load_tasks(folder)
    assert task == Task(
        "Écris 4.",
        name="my tâche",
        tags=["easy"],
        setup="cd /app\ntouch start\n",
        verify="/tests/check.sh",
        solution=task.solution,
        tests={".": folder / "tests"},
        limits={"mem_size_mib": 256},
        files={"a b.txt": "text"},
    )
    with agentenv.make("Terminal-v0", backend="namespace", tasks=folder) as env:
        env.reset()
        assert env.step(task.solution)[1] == 1


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('instruction = ""\nverfy = ""', "'verfy'.*did you mean 'verify'"),
        ('instruction = ""\nlimits.vcpu = 1', "'vcpu' in limits; did you mean 'vcpus'"),
        ('instruction = ""\nservices.db = {command = "x", helth = ""}', "did you mean 'health'"),
        ('instruction = ""\nlimits.disk_mib = "big"', "limits.disk_mib must be a size"),
        ('instruction = ""\nfiles.a.txt = ""', "in quotes"),
        ('instruction = ""\naccounts = ["a; reboot"]', "accounts must match"),
        ('instruction = ""\ntests."../x" = ""', "no '..'"),
        ('instruction = {from = "gone.md"}', "gone.md, which does not exist"),
        ('instruction = ""\nformat = 2', "format 2"),
        ('verify = "true"', "no instruction"),
        ('instruction = {from = "fifo"}', "fifo.*not a regular file"),
        ('instruction = ""\nfiles.a = {from = "fifo"}', "fifo.*not a regular file"),
        (f'instruction = ""\nverify_timeout = {"9" * 400}', "verify_timeout must be above 0"),
        ("instruction = ", "Invalid value"),
    ],
)
def test_a_fault_names_the_file_and_the_key(tmp_path, text, complaint):
    os.mkfifo(tmp_path / "fifo")
    tasks = agentenv.load_tasks(write_files(tmp_path, {"bad.toml": text}))
    with pytest.raises(agentenv.TaskError, match=f"bad.toml: .*{complaint}"):
        tasks[0]


def test_a_folder_is_searched_in_order(tmp_path):
    names = [
        "b.yaml",
        "a/one.toml",
        "a/two/task.toml",
        "a/two/data.toml",
        ".git/x.toml",
        "_data/x.toml",
    ]
    write_files(
        tmp_path,
        {
            name: "instruction: x" if name.endswith("yaml") else 'instruction = "x"'
            for name in names
        },
    )
    (tmp_path / "a/loop").symlink_to(tmp_path)
    tasks = agentenv.load_tasks(tmp_path)
    assert [task.name for task in tasks] == ["a/one", "a/two", "b"]
    assert (
        list(pickle.loads(pickle.dumps(tasks[1:])))
        == pickle.loads(pickle.dumps(copy.deepcopy(list(tasks))))[1:]
    )
    for path, complaint in [("none", "No such file"), ("empty", "holds no task")]:
        (tmp_path / "empty").mkdir(exist_ok=True)
        with pytest.raises(agentenv.TaskError, match=complaint):
            agentenv.load_tasks(tmp_path / path)


def test_ten_thousand_tasks_are_read_only_when_they_are_played(tmp_path):
    for number in range(10_000):
        (tmp_path / f"{number}.toml").write_text(f'instruction = "{number}"\nverify = "true"')
    tasks = agentenv.load_tasks(tmp_path)
    with agentenv.make_vec("Terminal-v0", 4, backend="namespace", tasks=tasks) as envs:
        observations, info = envs.reset(seed=0)
        assert list(observations) == info["task"].tolist()
        eventually(lambda: len(tasks._files.loaded) == 8)  # The spares' are read in the background.
        assert envs.reset(options={"task": "9999"})[0] == ("9999",) * 4
    assert (len(tasks), len(tasks._files.loaded)) == (10_000, 9)


def test_a_task_that_cannot_be_loaded_costs_one_episode(tmp_path):
    write_files(tmp_path, {"bad.toml": "[", "lost.toml": 'instruction = ""\nimage = "./gone"'})
    with agentenv.make_vec(
        "Terminal-v0", 1, backend="namespace", tasks=tmp_path, autoreset_mode="SameStep"
    ) as envs:
        with pytest.raises(agentenv.ImageError, match="gone does not exist"):
            envs.reset(options={"task": "lost"})
        envs.reset(seed=0, options={"task": Task("", verify="true")})
        assert envs.step(["submit"])[1] == 1
        finals = [envs.step(["ls"])[4]["final_info"] for _ in range(12)]
    assert {(info["task"][0], info["failure_reason"][0]) for info in finals} == {
        ("bad", "setup_fault"),
        ("lost", "setup_fault"),
    }


def test_yaml_numbers_mean_what_was_typed(tmp_path):
    text = "instruction: x\nenv: {MODE: 0755, AT: 12:30, PORT: 80}\n"
    text += "step_penalty: 1e-2\nverify_timeout: '5'"
    [task] = agentenv.load_tasks(write_files(tmp_path, {"a.yaml": text}))
    assert task.env == {"MODE": "0755", "AT": "12:30", "PORT": "80"}
    assert (task.step_penalty, task.verify_timeout) == (0.01, 5)


def test_finding_tasks_by_name_reads_each_file_once_and_then_only_its_own(tmp_path, monkeypatch):
    files = {f"{n:04}.toml": f'instruction = ""\nname = "task-{n}"' for n in range(1100)}
    reads, read = [], loading.read_table
    monkeypatch.setattr(loading, "read_table", lambda path: reads.append(path) or read(path))
    with agentenv.make(
        "Terminal-v0", backend="namespace", tasks=write_files(tmp_path, files)
    ) as env:
        for name in ("task-1099", "task-0", "task-1099", "task-1098"):
            assert env.reset(options={"task": name})[1]["task"] == name
    assert len(reads) == 1100 + 1


def test_a_digest_follows_the_content_and_not_the_place(tmp_path):
    def digest(folder, text, **fields):
        path = write_files(tmp_path / folder, {"data": text})
        return digest_of(agentenv.Task("Go.", files={".": path}, **fields))

    assert digest("a", "same") == digest("b", "same") == digest("b", "same", dense=False)
    others = [
        digest("a", "other"),
        digest("b", "same", verify="true"),
        digest("b", "same", reward=len),
    ]
    assert len({digest("b", "same"), *others}) == 4


def test_equal_tasks_are_resolved_once_but_callables_stay_their_own():
    with agentenv.make("Terminal-v0", backend="namespace", warm_spares=False) as env:
        for score in (1, 2):
            env.reset(options={"task": agentenv.Task("", reward=lambda _, score=score: score)})
            assert env.step("submit")[1] == score
        verifiers = set()
        for _ in range(2):
            env.reset(options={"task": agentenv.Task("", verify="true")})
            verifiers.add(env.unwrapped._engine.episode(0).spec.verifier)
        assert len(verifiers) == 1
