"""Branching an episode into other rows, as GRPO does."""

import pytest

import agentenv
from tests.support import AMPLE, SLOW_TO_EXIT, kill_machine

# Its start is not a function of the seed, so only a fork can repeat it.
UNREPEATABLE = agentenv.Task(
    "Report the number.",
    name="unrepeatable",
    setup="echo $SRANDOM >number",
    verify='test "$ANSWER" = "$(<number) $AGENTENV_SEED"',
    read_only=["/app/number"],
)


def test_forked_rows_continue_the_episode_with_its_task_and_step_count(make_envs):
    envs = make_envs(3, max_episode_steps=3, warm_spares=False)
    envs.reset(seed=[7, 8, 9], options={"task": [UNREPEATABLE, None, None]})
    envs.step(["word=kept; echo last", "", ""])

    observations, info = envs.fork(source=0, env_ids=[2, 1])
    assert observations == ("last\n", "last\n")
    assert info["env_id"].tolist() == [2, 1]
    assert (set(info["task"]), set(info["seed"])) == ({"unrepeatable"}, {7})

    observations = envs.step(["echo $word; cat number; rm number"] * 3)[0]
    assert len(set(observations)) == 1
    assert observations[0].startswith("kept\n")
    _, rewards, terminated, truncated, _ = envs.step(["submit 0", "submit $(<number) 7", "ls"])
    assert rewards.tolist() == [0, 1, 0]
    assert (terminated.tolist(), truncated.tolist()) == ([1, 1, 0], [0, 0, 1])


@pytest.mark.slow
def test_a_group_starts_from_one_identical_state(make_envs):
    envs = make_envs(4, tasks=[UNREPEATABLE], warm_spares=False)
    _, info = envs.reset(seed=0, options={"group_size": 2})
    assert info["seed"].tolist() == [0, 0, 2, 2]
    a, b, c, d = envs.step(["cat number"] * 4)[0]
    assert a == b != c == d


@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_a_process_that_is_still_exiting_is_not_in_a_forks_way(signal):
    with agentenv.make_vec("Terminal-v0", 2, backend="namespace", step_timeout=AMPLE) as envs:
        envs.reset()
        envs.step([f"row=0; {SLOW_TO_EXIT}; kill -{signal} $!", "row=1"])
        envs.fork(0, [1])
        assert envs.step(["echo $row"] * 2)[0][1] == "0\n"


def test_a_fork_that_cannot_be_done_changes_nothing():
    with agentenv.make_vec("Terminal-v0", 2, backend="namespace") as envs:
        with pytest.raises(agentenv.UsageError, match="must be in an episode"):
            envs.fork(0, [1])
        envs.reset()
        envs.step(["row=0; sleep 999 &", "row=1"])
        with pytest.raises(agentenv.ArgumentError, match="repeated"):
            envs.fork(0, [0, 1])
        with pytest.raises(agentenv.ArgumentError, match="group_size"):
            envs.reset(options={"group_size": 3})
        with pytest.raises(agentenv.SnapshotError, match="cannot carry processes"):
            envs.fork(0, [1])
        envs.send([""], env_ids=[1])
        with pytest.raises(agentenv.UsageError, match="in flight"):
            envs.fork(0, [1], processes="drop")
        envs.recv()
        assert envs.step(["echo $row"] * 2)[0] == ("0\n", "1\n")

        kill_machine(envs, 0)
        with pytest.raises(agentenv.MachineError):
            envs.fork(0, [1])
        assert envs.step(["echo $row"] * 2)[3].tolist() == [True, False]
