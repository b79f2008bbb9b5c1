"""Equal work of episodes that run together is graded once."""

import pytest

from agentenv import Task

pytestmark = pytest.mark.parametrize("backend", ["namespace"])

TASK = Task("", artifacts=["/app"], verify="cat /proc/sys/kernel/random/uuid; grep -q yes /app/a")


def gradings(envs, *actions, seed=None):
    """For each env, the first env whose verifier's run it got, and its reward."""
    envs.reset(seed=seed)
    _, rewards, _, _, info = envs.step(list(actions))
    outputs = list(info["verifier_output"])
    return [outputs.index(each) for each in outputs], rewards.tolist(), outputs


def test_only_equal_work_shares_a_grade(make_envs):
    actions = [
        "echo yes >a; submit",
        "echo no >a; echo other >/tmp/a; echo yes >a; submit",
        "echo nay >a; submit",
        "echo yes >a; chmod +x a; submit",
        "echo yes >a; touch b; submit",
        "echo yes >a; submit answer",
    ]
    envs = make_envs(6, tasks=[TASK], group_size=6)
    assert gradings(envs, *actions)[:2] == ([0, 0, 2, 3, 4, 5], [1, 1, 0, 1, 1, 1])


def test_another_seed_or_a_later_episode_is_graded_anew(make_envs):
    envs, actions = make_envs(2, tasks=[TASK]), ["echo yes >a; submit"] * 2
    sources, _, first = gradings(envs, *actions, seed=0)
    assert sources == [0, 1]
    assert {*first}.isdisjoint(gradings(envs, *actions, seed=0)[2])
