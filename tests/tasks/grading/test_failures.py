"""A fault is never the policy's choice, and a failure of the host's is never a 0."""

import dataclasses
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import agentenv
from agentenv import Task
from agentenv.machines.namespace.cgroups import find_parents, is_unified
from tests.support import AMPLE, BRIEFLY, machine_of, write_files

CHECKS = Task("", verify="grep -qx yes out || exit 1", step_penalty=0.25)
COPIES = dataclasses.replace(CHECKS, artifacts=["/app"])
rarely = pytest.mark.heavy_when_emulated


def assert_fails(step, steps=1):
    _, reward, terminated, truncated, info = step
    assert (reward, info["error"], info["success"]) == (-0.25 * steps, "", False)
    assert terminated or truncated


@pytest.mark.slow_when_emulated
@pytest.mark.parametrize(
    "task", [CHECKS, pytest.param(COPIES, marks=rarely)], ids=["here", "clean"]
)
def test_a_machine_with_no_shell_is_graded_as_it_stands(play, task):
    assert_fails(step := play(task, "rm /bin/bash /bin/sh; exit", "ls"), steps=2)
    assert step[4]["reward_reason"].startswith("The machine could not start /bin/sh")
    assert play(task, "echo yes >out; rm /bin/bash /bin/sh; exit", "ls")[1] == 0.5


@pytest.mark.slow
@rarely
@pytest.mark.parametrize(
    ("task", "action"),
    [
        (dataclasses.replace(CHECKS, verify_timeout=4 * BRIEFLY), "mkfifo out"),
        (dataclasses.replace(CHECKS, verify="test -e out || exit 1; ./out"), "touch out"),
        (
            dataclasses.replace(CHECKS, verify="cat out >$REWARD_FILE || rm $REWARD_FILE; false"),
            ">out",
        ),
        (COPIES, "truncate -s 2G out"),
        (COPIES, "mkdir -p $(printf 'd/%.0s' {1..1500})"),
    ],
    ids=["pipe", "no program", "no score", "large", "deep"],
)
def test_breaking_the_grading_is_a_failure(play, task, action):
    assert_fails(play(task, f"{action}; submit"))


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_machine_that_cannot_be_forked_is_graded_as_it_stands(play):
    assert_fails(play(dataclasses.replace(CHECKS, dense=True), "rm /bin/bash /bin/sh"))


@pytest.mark.parametrize("backend", ["namespace"])
def test_breaking_the_verifier_earns_no_more_than_doing_nothing(play):
    task = Task("", verify="test ! -e out || exit 127; echo -1 >$REWARD_FILE")
    assert play(task, "touch out; submit")[1] == play(task, "submit")[1] == -1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize(
    "action",
    [
        "for i in {1..100}; do while :; do :; done & done",
        """python -c "
import ctypes
libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p
open('/proc/self/oom_score_adj', 'w').write('0')
while (id := libc.shmget(0, 1 << 18, 0o600)) >= 0:
    ctypes.memset(at := libc.shmat(id, None, 0), 1, 1 << 18); libc.shmdt(ctypes.c_void_p(at))"
        tail /dev/zero""",
    ],
    ids=["busy loops", "shared memory"],
)
def test_starving_the_verifier_is_a_failure(make_env, action):
    verify = "python -c 'bytearray(32 << 20); sum(range(10**7))' && false"
    limits = {"mem_size_mib": 128, "max_episode_steps": 1}
    fields = {"image": "python", "verify": verify, "verify_timeout": 4, "limits": limits}
    env = make_env(tasks=[dataclasses.replace(CHECKS, **fields)], warm_spares=False)
    env.reset()
    assert_fails(env.step(action))


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("action", [":", "echo { >out", "mkfifo out", "ln -s /etc/passwd out"])
def test_work_that_breaks_a_reward_callable_is_a_failure(play, action):
    task = Task("", reward=lambda it: json.loads(it.read("out")) == 1, step_penalty=0.25)
    assert_fails(play(task, f"{action}; submit"))
    assert play(task, "echo 1 >out; submit")[1] == 0.75


@pytest.mark.parametrize("backend", ["namespace"])
def test_output_that_breaks_a_reward_callable_is_a_failure(play):
    task = Task(
        "",
        setup="echo 0 >out",
        verify="cat out",
        reward=lambda it: int(it.output),
        step_penalty=0.25,
    )
    assert_fails(play(task, "echo no >out; submit"))


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_judge_that_fails_by_chance_fails_no_one(play):
    answers = [1, 0]
    calls = []

    def judge(outcome):
        calls.append(outcome)
        return answers[outcome.answer != "yes"] / (len(calls) > 1)

    assert play(Task("", reward=judge), "submit yes")[1] == 1


@pytest.mark.slow
@rarely
@pytest.mark.parametrize(
    "damage",
    [
        "rm /bin/bash /bin/sh",
        "rm /bin/bash; cp /bin/true /bin/bash",
        "rm -r /logs/a*; >/logs/agent",
    ],
)
def test_damage_between_steps_costs_the_later_ones(make_env, tmp_path, damage):
    steps = "".join(f'[[steps]]\nname = "{name}"\n' for name in "ab")
    files = {
        "task.toml": f'[environment]\ndocker_image = "agentenv/minimal"\n{steps}',
        "tests/test.sh": "#!/bin/bash\nrm /tmp/a; echo $((!$?)) >/logs/verifier/reward.txt",
        **{f"steps/{name}/instruction.md": name for name in "ab"},
    }
    env = make_env(tasks=write_files(tmp_path, files), warm_spares=False)
    env.reset()
    step = env.step(f"touch /tmp/a; {damage}; submit; exit")
    step = step if step[2] else env.step("submit")
    assert (step[1], step[2], step[4]["error"]) == (0.5, True, "")


@pytest.mark.slow
@rarely
def test_a_reward_file_may_be_large_but_not_endless(play):
    names = [f"a rather long name for the test with the number {n}" for n in range(30_000)]
    report = f"{{ echo 1..30000; seq -f 'ok - {names[0][:-1]}%g' 0 29999; }} >$REWARD_FILE"
    task = Task(
        "", verify=f"{report}; test ! -e big || truncate -s 1T $REWARD_FILE", pass_to_pass=names
    )
    assert play(task, "submit")[1] == 1
    _, reward, _, _, info = play(task, "touch big; submit")
    assert (reward, info["error"], "it is 64 MiB or more" in info["reward_reason"]) == (0, "", True)
    always = dataclasses.replace(task, setup="touch big")
    assert "it is 64 MiB or more" in play(always, "submit")[4]["error"]


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_verifier_that_cannot_download_its_tools_is_a_fault(play):
    download = "test -e tool || echo 'curl: (6) Could not resolve host: example.com'"
    verify = f"{download}; PATH=. tool; echo $((!$?)) >$REWARD_FILE"
    task = Task("", verify=verify, step_penalty=0.25)
    for solution in ("", "touch work; submit"):
        step = play(dataclasses.replace(task, solution=solution), "touch work; submit")
        assert step[4]["error"].startswith("The verifier tries to download")
    assert_fails(play(dataclasses.replace(task, verify="echo FileNotFoundError; false"), "submit"))
    assert_fails(play(dataclasses.replace(task, setup="cp /bin/true tool"), "rm tool; submit"))
    assert_fails(play(dataclasses.replace(task, solution="cp /bin/true tool; submit"), "submit"))


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_verifier_that_breaks_on_the_solution_too_is_a_fault(play):
    task = Task("", verify="test -e out || exit 1; judge", solution="touch out; submit")
    assert "judge: command not found" in play(task, task.solution)[4]["error"]


@pytest.fixture
def small_disk(own_cache, at_the_end):
    """A cache with 200 MiB of room."""
    own_cache.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "cache", own_cache], check=True)
    at_the_end(subprocess.run, ["umount", "--lazy", own_cache])
    return own_cache


@pytest.mark.isolated
def test_a_full_disk_of_the_hosts_is_a_fault(small_disk):
    task = Task("", verify="test $(stat -c %s out) = $((40 << 20))")
    with agentenv.make("Terminal-v0", tasks=[task], disk_mib=1024, step_timeout=AMPLE) as env:
        write = "head -c 40M /dev/zero >out; submit"
        env.reset()
        assert env.step(write)[1] == 1
        env.reset()
        with (small_disk / "other").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(small_disk).free - (1 << 20))
        assert "cache has been full" in env.step(write.replace("40M", "99M"))[4]["error"]


@pytest.mark.isolated
def test_a_kill_for_the_hosts_memory_is_a_fault():
    """The cgroup above the machines stands for the host."""
    task = Task("", verify="false", step_penalty=0.25)
    with agentenv.make("Terminal-v0", backend="namespace", tasks=[task], step_timeout=AMPLE) as env:
        env.reset()
        assert_fails(env.step("tail /dev/zero; submit"))
        env.reset()
        lines = Path(f"/proc/{machine_of(env).process.pid}/cgroup").read_text().splitlines()
        own = next(line for line in lines if is_unified() or "memory" in line)
        parent = find_parents()["memory"] / Path(own).parent.name
        (parent / ("memory.max" if is_unified() else "memory.limit_in_bytes")).write_text("100M")
        assert "host ran out of memory" in env.step("tail /dev/zero; submit")[4]["error"]
