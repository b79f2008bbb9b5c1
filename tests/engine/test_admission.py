"""While the host is short of memory, new episodes and gradings wait."""

import os

import pytest

import agentenv
from agentenv.machines import usage
from agentenv.machines.provisioning import admission, pressure
from tests.support import eventually, machine_of, write_files

pytestmark = pytest.mark.parametrize("backend", ["namespace"])


@pytest.fixture
def memory(monkeypatch):
    """A test cannot use up the host's own."""
    state = {"available": 1 << 40}
    monkeypatch.setattr(admission, "available_memory", lambda: state["available"])
    monkeypatch.setattr(admission, "_POLL_SECONDS", 0.001)
    return state


def test_a_new_episode_waits_while_a_running_one_goes_on(make_envs, memory):
    envs = make_envs(2, warm_spares=False, autoreset_mode="NextStep")
    envs.reset()
    assert envs.step(["submit yes", "true"])[1].tolist() == [1, 0]
    memory["available"] = 0
    envs.send(["", "echo on"])
    outputs, *_, info = envs.recv(1)
    assert (list(outputs), info["env_id"].tolist()) == (["on\n"], [1])
    assert not len(envs.recv(timeout=0.3)[0])

    memory["available"] = 1 << 40
    outputs, *_, info = envs.recv()
    assert (list(outputs), list(info["error"])) == (["Say yes."], [""])


def test_a_wait_with_no_end_is_an_error_that_names_memory(make_env, memory, monkeypatch):
    make_env(warm_spares=False).reset()
    monkeypatch.setattr(admission, "MAX_WAIT_SECONDS", 0)
    memory["available"] = 0
    with pytest.raises(agentenv.HostError, match="memory to spare"):
        make_env(warm_spares=False).reset()


def test_the_only_episode_always_starts_and_is_graded(make_env, memory):
    memory["available"] = 0
    (env := make_env(warm_spares=False)).reset()
    assert env.step("submit yes")[1] == 1


def test_gradings_take_turns(make_envs, memory):
    task = agentenv.Task("", verify="date +%s%N; sleep 0.2; date +%s%N")
    envs = make_envs(4, tasks=[task], warm_spares=False)
    envs.reset()
    memory["available"] = 0
    _, rewards, _, _, info = envs.step(["submit"] * 4)
    times = [time for run in sorted(map(str.split, info["verifier_output"])) for time in run]
    assert (rewards.tolist(), times) == ([1] * 4, sorted(times))


def test_the_cpus_go_to_the_busy_machine_that_holds_the_most(make_envs, memory, monkeypatch):
    monkeypatch.setattr(pressure.os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(pressure, "_FAVOURED_PER_CPU", 1)
    monkeypatch.setattr(pressure, "_TURN_SECONDS", 3600)
    envs = make_envs(3, warm_spares=False)
    envs.reset()
    cgroups = [machine_of(envs, each).cgroup for each in range(3)]

    def idle():
        return [each.owner.peek(each.name, "cpu.idle").strip() for each in cgroups]

    if not all(idle()):
        pytest.skip("needs cgroups, and Linux 5.15")
    hold, spin = "printf -v held %{}s", "; (while :; do :; done) &"
    envs.step([hold.format(10) + spin, hold.format(10**7) + spin, hold.format(3 * 10**7)])
    memory["available"] = 0
    eventually(lambda: idle() == [b"1", b"0", b"1"])
    monkeypatch.setattr(pressure, "_TURN_SECONDS", 0)
    eventually(lambda: idle() == [b"0", b"0", b"1"])
    memory["available"] = 1 << 40
    eventually(lambda: idle() == [b"0"] * 3)


def test_a_small_host_plays_many_at_once(make_envs, memory):
    memory["available"] = 200 << 20
    (envs := make_envs(4)).reset()
    assert envs.step(["submit yes"] * 4)[1].all()


@pytest.mark.parametrize(
    ("limit", "used", "prefix"),
    [("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")],
)
def test_a_cgroups_cache_of_files_is_available(backend, monkeypatch, tmp_path, limit, used, prefix):
    counts = f"{prefix}inactive_file 20\n{prefix}active_file 300\n"
    write_files(
        tmp_path, {f"memory.{limit}": "1000", f"memory.{used}": "999", "memory.stat": counts}
    )
    monkeypatch.setattr(usage, "own_folders", lambda controller: [tmp_path])
    assert usage.available_memory() == 321


def test_the_last_reading_stands_while_none_can_be_taken(make_envs, memory, monkeypatch):
    (envs := make_envs(2)).reset()
    monkeypatch.setattr(admission, "available_memory", lambda: os.dup(-1))
    envs.reset()
    assert envs.step(["submit yes"] * 2)[1].all()
