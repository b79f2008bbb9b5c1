"""A busy host changes no grade. Work is measured in CPU time, so no test depends on speed."""

import os
import subprocess
import time

import pytest

from agentenv import Task
from agentenv.machines.namespace.cgroups import find_parents
from tests.support import EMULATED

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CPU = min(os.sched_getaffinity(0))
RIVALS, MANY_RIVALS, STEPS = 7, 23, 4
SECONDS = 2 if EMULATED else 0.4
LIMIT = 4 * SECONDS  # Beside the rivals, the work takes twice as long as that.


@pytest.fixture
def work(backend):
    """A VM's counts of CPU time are off under load, so there it is the time less steal time."""
    used = "read -ra s </proc/$BASHPID/stat; ((t = s[13] + s[14] + s[15] + s[16], 1))"
    if backend == "firecracker":
        used = "read -ra s </proc/stat; read u _ </proc/uptime; ((t = ${u/./} - s[8], 1))"

    def work(command=":", seconds=SECONDS):
        goes_on = f"{used}; ((t < t0 + {seconds * 100:g}))"
        return f"{{ {used}; t0=$t; while {goes_on}; do {command}; done; }}"

    return work


@pytest.fixture
def crowd(closing):
    """From its call on, busy processes share the machines' one CPU. They are started ahead, since
    that would take the episode's time."""
    command = ["taskset", "-c", str(CPU), "sh", "-c", "read _; while :; do :; done"]
    rivals = [
        closing(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        for _ in range(MANY_RIVALS)
    ]
    yield lambda count=RIVALS: [rival.stdin.close() for rival in rivals[:count]]
    for rival in rivals:
        rival.kill()


@pytest.fixture
def start(make_env):
    def start(task, **options):
        env = make_env(tasks=[task], cpu_affinity=[CPU], warm_spares=False, **options)
        env.reset()
        return env

    return start


def test_a_step_and_an_episode_do_not_count_their_wait(start, crowd, work):
    env = start(Task(""), step_timeout=LIMIT, episode_timeout=1.5 * LIMIT)
    crowd()
    # It starts no program, since the time for that depends on the host's speed.
    output, _, terminated, truncated, info = env.step(f"{work()}; echo done")
    assert (output, terminated, truncated, info["timed_out"]) == ("done\n", False, False, False)


@pytest.mark.heavy_when_emulated
def test_a_step_that_reads_its_programs_from_disk_is_graded(start, crowd, work):
    env = start(Task("", verify="test -e done"), step_timeout=LIMIT, episode_timeout=1.5 * LIMIT)
    crowd()
    _, reward, terminated, _, info = env.step(f"({work()}); touch done; submit")
    assert (reward, terminated, info["timed_out"]) == (1, True, False)


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("command", [":", "/bin/true"], ids=["one process", "many"])
def test_an_exec_does_not_count_its_wait(start, crowd, work, command):
    env = start(Task("", verify="true"), episode_timeout=1.5 * LIMIT)
    crowd()
    assert env.unwrapped.sandbox.exec(work(command), timeout=LIMIT).exit_code == 0
    assert env.step("submit")[1:3] == (1, True)


@pytest.mark.heavy_when_emulated
def test_a_set_up_and_a_verifier_do_not_count_their_wait(start, crowd, work):
    verify = f"untrusted --timeout {LIMIT} bash -c '{work()}'"
    task = Task("", setup=work(), setup_timeout=LIMIT, verify=verify, verify_timeout=1.5 * LIMIT)
    env = start(Task(""))
    crowd()
    env.reset(options={"task": task})
    assert env.step("submit")[1] == 1


@pytest.mark.heavy_when_emulated
def test_a_time_penalty_does_not_count_the_wait(start, crowd, work):
    env = start(Task("", verify="true", time_penalty=1))
    crowd(MANY_RIVALS)
    for _ in range(STEPS):  # Each ends between two of the clock's samples.
        env.step(work(seconds=SECONDS / 2))
    worked = STEPS * SECONDS / 2
    assert worked / 2 < 1 - env.step("submit")[1] < 3 * worked


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize(
    "endless",
    ["sleep 999", "while :; do :; done", "for i in {1..9}; do while :; do :; done & done; wait"],
    ids=["sleeping", "spinning", "contending"],
)
def test_what_never_ends_is_still_stopped(start, crowd, endless):
    env = start(Task(""), step_timeout=SECONDS)
    crowd()
    *_, truncated, info = env.step(endless)
    assert (truncated, info["timed_out"]) == (False, True)


@pytest.mark.heavy_when_emulated
def test_neither_sleep_nor_a_machines_own_processes_buy_time(start, work):
    env = start(Task(""), step_timeout=SECONDS)
    assert env.step(f"for i in {{1..8}}; do {work(seconds=2 * SECONDS)} & done; wait")[4][
        "timed_out"
    ]
    assert env.step(f"sleep {LIMIT}")[4]["timed_out"]


@pytest.mark.parametrize("backend", ["namespace"])
def test_the_host_waits_as_long_as_the_guest_does(start, crowd, work, monkeypatch):
    monkeypatch.setattr("agentenv._core.channel.GRACE_SECONDS", 3)
    env = start(Task("", verify="true"), step_timeout=2)
    crowd()
    assert env.step(f"{work(seconds=0.9)}; submit")[1:3] == (1, True)


@pytest.mark.parametrize("backend", ["namespace"])
def test_an_episodes_clock_stands_while_it_waits_for_others_or_is_graded(make_envs):
    hasty = Task("", verify="test -e slow && sleep 3", dense=True, limits={"episode_timeout": 2.5})
    envs = make_envs(2, warm_spares=False)
    envs.reset(options={"task": [hasty, Task("")]})
    began = time.monotonic()
    envs.step(["touch slow", "sleep 6"])
    assert envs.unwrapped._engine.table.age_ms(0) / 1000 < time.monotonic() - began - 3


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.skipif(not find_parents(), reason="Only a cgroup counts such children")
def test_children_that_no_one_waits_for_buy_no_time(start, crowd):
    program = """if 1:
        import os, signal, time
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for _ in range(200):
            if not os.fork():
                while time.process_time() < 0.008: pass
                os._exit(0)
            try: os.wait()
            except OSError: pass"""
    env = start(Task("", image="python", files={"work.py": program}), step_timeout=0.5)
    crowd()
    assert env.step("python work.py")[4]["timed_out"]
