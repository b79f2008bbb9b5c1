"""While the host is short of memory, new episodes and gradings wait."""

import pytest

import agentenv
from agentenv.machines.provisioning import admission

pytestmark = pytest.mark.parametrize("backend", ["namespace"])


@pytest.fixture
def memory(monkeypatch):
    """A test cannot use up the host's own."""
    state = {"available": 1 << 40}
    monkeypatch.setattr(admission, "available_memory", lambda: state["available"])
    monkeypatch.setattr(admission, "_POLL_SECONDS", 0)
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
