"""Our envs inside Gymnasium's wrappers, and ours around those."""

import dataclasses
import types

import gymnasium
import pytest
from gymnasium.wrappers import TimeLimit

import agentenv
from agentenv.evaluation.trajectories import read_header
from tests.support import run_python

pytestmark = pytest.mark.parametrize("backend", ["namespace"])

TASK = agentenv.Task("Make the file out.", verify="test -e out", step_penalty=1 / 128)


def play(env):
    """How long an episode that never submits is, and its last reward and reason."""
    env.reset()
    for length in range(1, 200):
        _, reward, terminated, truncated, info = env.step(": >out")
        if terminated or truncated:
            return length, reward, info["failure_reason"]
    return None


def graded_at(length):
    return length, 1 - length / 128, "step_limit"


@pytest.fixture
def make(defaults, closing):
    options = defaults | {"tasks": [TASK]}
    return lambda **more: closing(gymnasium.make("agentenv:Terminal-v0", **options | more))


@pytest.mark.parametrize("limit", [1, 3, 100])
def test_gymnasiums_limit_is_graded(make, limit):
    env = make(max_episode_steps=limit)
    assert [play(env), play(env)] == [graded_at(limit)] * 2


def test_the_lowest_limit_that_was_given_holds(make):
    task = dataclasses.replace(TASK, limits={"max_episode_steps": 4})
    assert play(make(max_episode_steps=9, tasks=[task])) == graded_at(4)
    assert play(make(max_episode_steps=2, tasks=[task])) == graded_at(2)
    assert play(make(max_episode_steps=9, config={"max_episode_steps": 5})) == graded_at(5)
    assert play(TimeLimit(make(max_episode_steps=9), 6)) == graded_at(6)
    assert play(make(max_episode_steps=3, disable_env_checker=False)) == graded_at(3)


def test_a_borrowers_limit_ends_with_its_lease(defaults):
    with agentenv.Pool("Terminal-v0", 1, **defaults | {"tasks": [TASK]}) as pool:
        with TimeLimit(pool.acquire(), 2) as env:
            assert play(env) == graded_at(2)
        with pool.acquire() as env:
            assert play(env) == graded_at(50)


def test_a_limit_that_counts_other_steps_is_not_taken(make):
    class Twice(gymnasium.Wrapper):
        def step(self, action):
            self.env.step(action)
            return self.env.step(action)

    assert play(TimeLimit(Twice(make()), 30)) == (25, *graded_at(50)[1:])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_gymnasiums_vector_envs_are_graded_at_the_limit(backend, mode):
    own = {"shared_memory": False} if mode == "async" else {}
    code = f"""
        import gymnasium, agentenv
        envs = gymnasium.make_vec(
            "agentenv:Terminal-v0", 2, {mode!r}, {own},
            max_episode_steps=60, backend={backend!r}, tasks=[agentenv.Task("", verify="true")],
            step_timeout=120,
        )
        envs.reset(seed=0)
        steps = [envs.step(("true", "true")) for _ in range(121)]
        print([(at, step[1].tolist()) for at, step in enumerate(steps, 1) if step[3].any()])
        envs.close()
    """
    assert run_python(code) == "[(60, [1.0, 1.0]), (121, [1.0, 1.0])]\n"


def test_a_recording_keeps_the_limit_and_what_was_set_around_it(make, tmp_path):
    env = make(max_episode_steps=3)
    assert env.spec.max_episode_steps == 3  # The wrapper keeps that spec from now on.
    with agentenv.record(agentenv.vary(env, ["names"]), tmp_path) as recorded:
        assert play(recorded) == graded_at(3)
    options = read_header(tmp_path)["options"]
    assert (options["max_episode_steps"], options["variation"]) == (3, ["names"])


@pytest.mark.parametrize("name", ["vary", "surprise", "numeric", "record"])
def test_around_a_foreign_vector_wrapper_ours_step_and_refuse_the_rest(make_envs, tmp_path, name):
    arguments = {"numeric": [["submit yes"]], "record": [tmp_path]}.get(name, [])
    action = 0 if name == "numeric" else "submit yes"
    foreign = gymnasium.wrappers.vector.RecordEpisodeStatistics(make_envs(1))
    with getattr(agentenv, name)(foreign, *arguments) as envs:
        envs.reset()
        calls = {"send": [[action]], "recv": [], "async_reset": [], "fork": [0, []], "sandbox": [0]}
        for method, given in calls.items():
            with pytest.raises(agentenv.UsageError, match=f"Statistics has no {method}"):
                getattr(envs, method)(*given)
        assert envs.step([action])[4]["episode"]["r"].tolist() == [1]


def test_what_is_not_a_gymnasium_wrapper_is_refused(make):
    env = make()
    for foreign in (types.SimpleNamespace(unwrapped=env), agentenv.OldGym(env)):
        with pytest.raises(agentenv.ArgumentTypeError, match="not a Gymnasium wrapper"):
            agentenv.vary(foreign)
