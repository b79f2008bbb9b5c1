"""What a trainer does, within one process."""

import copy
import errno
import gc
import os
import resource
import signal
import threading
import warnings
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import agentenv
from agentenv._core import channel
from agentenv.engine import local
from tests.support import (
    BRIEFLY,
    EMULATED,
    agent_pid,
    descendants,
    eventually,
    kill_machine,
    machine_of,
)


def test_recv_returns_what_is_ready_while_the_rest_runs(make_envs):
    envs = make_envs(3)
    envs.reset()
    envs.send(["sleep 999", "echo two"], env_ids=[0, 2])
    observations, *_, info = envs.recv()
    assert (observations, info["env_id"].tolist()) == (("two\n",), [2])

    observations, rewards, _, _, empty = envs.recv(timeout=0.05)
    assert (observations, rewards.shape) == ((), (0,))
    assert {k: v.dtype for k, v in empty.items()} == {k: v.dtype for k, v in info.items()}

    envs.send(["submit yes", "submit no"], env_ids=np.array([2, 1]))
    _, rewards, terminated, _, info = envs.recv(min_count=2)
    assert dict(zip(info["env_id"], rewards, strict=True)) == {1: 0, 2: 1}
    assert terminated.all()
    envs.send([None], env_ids=[1])
    assert envs.recv()[0] == ("Say yes.",)


def test_misuse_raises_at_once_and_leaves_the_env_usable(make_envs):
    envs = make_envs(2, autoreset_mode="Disabled", warm_spares=False)
    with pytest.raises(agentenv.UsageError, match="reset"):
        envs.step(["ls", "ls"])
    envs.reset()
    mistakes = [
        (agentenv.UsageError, envs.recv),
        (TypeError, lambda: envs.step("ab")),
        (TypeError, lambda: envs.step(["touch x", None])),
        (ValueError, lambda: envs.step(["touch x"])),
        (ValueError, lambda: envs.send(["touch x"] * 2, env_ids=[0, 0])),
        (ValueError, lambda: envs.send(["touch x"] * 2, env_ids=[0, 2])),
        (ValueError, lambda: envs.send(["touch x"], env_ids=[-1])),
        (TypeError, lambda: envs.send(["touch x"], env_ids=[0.0])),
        (ValueError, lambda: envs.reset(seed=-1)),
        (ValueError, lambda: envs.reset(seed=[1])),
        (ValueError, lambda: envs.reset(options={"task": "unknown"})),
        (ValueError, lambda: envs.reset(options={"reset_mask": np.zeros(2, bool)})),
        (TypeError, lambda: envs.reset(options={"reset_mask": [True, False]})),
    ]
    for kind, mistake in mistakes:
        with pytest.raises(kind) as caught:
            mistake()
        assert isinstance(caught.value, agentenv.AgentEnvError)

    envs.send(["submit"], env_ids=[1])
    with pytest.raises(agentenv.UsageError, match="in flight"):
        envs.step(["touch x"] * 2)
    envs.recv()
    with pytest.raises(agentenv.UsageError, match="is over"):
        envs.step(["touch x"] * 2)
    envs.send(["ls; echo fine"], env_ids=[0])
    assert envs.recv()[0] == ("fine\n",)

    envs.close()
    envs.close()
    for call in (envs.reset, envs.recv, lambda: envs.step(["", ""]), lambda: envs.fork(0, [1])):
        with pytest.raises(agentenv.UsageError, match="closed"):
            call()


def test_a_reset_drops_the_work_in_flight(make_envs):
    envs = make_envs(3)
    envs.reset()
    envs.send(["submit"], env_ids=[2])
    envs.recv()
    envs.send(["echo old; submit yes", "sleep 999", None])
    assert envs.reset()[0] == ("Say yes.",) * 3
    with pytest.raises(agentenv.UsageError, match="No step"):
        envs.recv()
    observations, rewards, terminated, *_ = envs.step(["echo new"] * 3)
    assert (observations, rewards.any(), terminated.any()) == (("new\n",) * 3, False, False)


def test_returned_arrays_never_change(make_envs):
    envs = make_envs(1, obs_type="array")
    kept = [envs.reset(seed=1), envs.step(["echo one; false"])]
    envs.send(["echo two; submit yes"])
    kept.append(envs.recv())
    copies = copy.deepcopy(kept)
    envs.reset(seed=2)
    envs.step(["echo something else"])
    envs.close()
    assert data_equivalence(tuple(kept), tuple(copies), exact=True)


def test_views_are_read_only_hold_nothing_old_and_stay_safe(make_envs):
    envs = make_envs(1, obs_type="array", copy=False, max_observation_bytes=1024)
    first, _ = envs.reset()
    envs.step(["printf %0800d"])
    view, *_, info = envs.step(["echo hi"])
    assert np.shares_memory(first, view)
    assert not view.flags.writeable
    assert (view.tobytes(), info["length"][0]) == (b"hi\n".ljust(1024, b"\0"), 3)
    envs.step(["printf %0800d"])
    envs.reset()
    envs.close()
    assert view.tobytes().rstrip(b"\0") == b"Say yes."


def test_ctrl_c_ends_a_wait_and_the_env_goes_on(make_envs):
    envs = make_envs(2, step_timeout=9999)
    envs.reset()
    threading.Timer(BRIEFLY, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        envs.step(["sleep 9999", "echo done"])
    assert envs.recv()[0] == ("done\n",)
    envs.close()
    assert not descendants()


def test_machines_outlive_the_thread_that_made_them_and_forked_workers(make_envs):
    made = []
    thread = threading.Thread(target=lambda: made.append(make_envs(1)) or made[0].reset())
    thread.start()
    thread.join()
    (envs,) = made
    envs.step(["kept=yes"])

    with warnings.catch_warnings(action="ignore"):  # Python 3.12 warns of fork with threads.
        if not (worker := os.fork()):
            try:
                envs.step(["kept=no"])
            except agentenv.UsageError:
                envs.close()
                os._exit(0)
            os._exit(1)
    assert os.waitpid(worker, 0)[1] == 0
    assert envs.step(["echo $kept"])[0] == ("yes\n",)


@pytest.mark.parametrize("mode", ["NextStep", pytest.param("SameStep", marks=pytest.mark.slow)])
def test_a_killed_machine_truncates_its_row_and_the_slot_recovers(make_envs, mode):
    envs = make_envs(2, autoreset_mode=mode)
    envs.reset()
    envs.send(["sleep 999", "echo calm"])
    kill_machine(envs, 0)
    _, rewards, terminated, truncated, info = envs.recv(min_count=2)
    row = info["env_id"].tolist().index(0)
    final = info.get("final_info", info)
    assert (rewards[row], terminated[row], truncated[row], truncated[1 - row]) == (0, 0, 1, 0)
    assert final["failure_reason"][row] == "machine_fault"
    assert "died" in final["error"][row]
    envs.step(["", ""])
    assert envs.step(["submit yes"] * 2)[1].tolist() == [1, 1]


def test_a_silent_machine_is_given_up(make_env, monkeypatch):
    monkeypatch.setattr(channel, "GRACE_SECONDS", 0.2)
    env = make_env(step_timeout=0.2, warm_spares=False)
    env.reset()
    os.kill(agent_pid(machine_of(env)), signal.SIGSTOP)
    _, reward, terminated, truncated, info = env.step("true")
    assert (reward, terminated, truncated) == (0, False, True)
    assert "stopped answering" in info["error"]


def test_the_env_recovers_when_all_its_processes_are_killed(make_env):
    env = make_env()
    env.reset()
    spare = env.unwrapped._engine._slots[0].spares[0].future.result().machine
    for pid in descendants():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    eventually(spare.channel.has_hung_up)
    assert env.step("true")[3]
    env.reset()
    assert env.step("submit yes")[1] == 1


def test_an_env_that_is_dropped_takes_its_machines_along(defaults):
    before = len(os.listdir("/proc/self/fd"))
    agentenv.make_vec("Terminal-v0", 1, **defaults).reset()
    gc.collect()
    eventually(lambda: not descendants() and len(os.listdir("/proc/self/fd")) == before)


def test_closing_does_not_wait_for_a_set_up(make_envs):
    envs = make_envs(1, tasks=[agentenv.Task("", setup="sleep 9999", setup_timeout=9999)])
    envs.reset(options={"task": agentenv.Task("")})
    envs.close()
    assert not descendants()


@pytest.mark.slow
def test_running_out_of_descriptors_names_the_limit(defaults, monkeypatch):
    monkeypatch.setattr(local, "allow_envs", lambda count: None)  # as at the hard limit
    with agentenv.make("Terminal-v0", **defaults) as env:  # Imports need descriptors too.
        env.reset()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    outcomes = []
    for free in [*range(0, 16, 3 if EMULATED else 1), 40]:
        with ExitStack() as stack:
            stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
            resource.setrlimit(resource.RLIMIT_NOFILE, (600, limits[1]))
            _use_up_descriptors(stack, leaving=free)
            try:
                with agentenv.make("Terminal-v0", **defaults) as env:
                    env.reset()
                    outcomes.append(env.step("submit yes")[1])
            except agentenv.HostError as error:
                outcomes.append("named" if "ulimit -n" in str(error) else str(error))
    assert (outcomes[0], outcomes[-1], set(outcomes)) == ("named", 1, {"named", 1})


@pytest.mark.parametrize("backend", ["namespace"])
def test_the_limit_on_descriptors_is_raised_for_one_more_env(make_env):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (600, limits[1]))
        _use_up_descriptors(stack, leaving=2)
        assert make_env().reset()[0] == "Say yes."


def _use_up_descriptors(stack, leaving):
    taken = []
    with pytest.raises(OSError, match=os.strerror(errno.EMFILE)):
        taken.extend(iter(lambda: os.dup(0), None))
    for fd in taken[:leaving]:
        os.close(fd)
    for fd in taken[leaving:]:
        stack.callback(os.close, fd)


def test_a_very_long_tmpdir_works(make_env, tmp_path, monkeypatch):
    deep = tmp_path / ("long" * 50) / ("with space é" * 10)
    deep.mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    with make_env(warm_spares=False) as env:
        env.reset()
        assert env.step("submit yes")[1] == 1
    assert not list(deep.iterdir())
