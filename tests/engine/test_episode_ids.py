"""An episode's id, as its trainer, the trainer's servers and a recording see it."""

import asyncio

import numpy as np
import pytest

import agentenv
from agentenv import Task, aio
from agentenv.evaluation.trajectories import read_rows
from tests.engine.echo import Echo

PLAIN = {"tasks": [Task("")]}

on_namespace = pytest.mark.parametrize("backend", ["namespace"])


@pytest.fixture
def echo(closing, tmp_path):
    return closing(Echo(tmp_path / "echo"))


def ids_of(envs):
    return [envs.sandbox(env_id).episode_id for env_id in range(envs.num_envs)]


@pytest.mark.slow_when_emulated
def test_a_server_is_told_each_episodes_own_id(make_envs, echo):
    envs = make_envs(2, **PLAIN, allowed_domains=echo.hosts, group_size=2)
    seen = []

    def check():
        assert list(envs.step([echo.call] * 2)[0]) == ids_of(envs)
        seen.extend(ids_of(envs))

    _, info = envs.reset(options={"episode_id": ["run 7/0", np.int64(12)]})
    assert "episode_id" not in info
    check()
    envs.step(["submit"] * 2), envs.step([""] * 2)
    check()
    envs.fork(0, [1])
    check()
    assert seen[:2] == ["run 7/0", "12"]
    assert seen[4] == seen[2]
    assert len(set(seen)) == 5


@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("apart", [{}, {"artifacts": ["/app"]}, {"dense": True}])
def test_a_verifier_calls_as_the_episode_that_it_grades(make_env, echo, apart):
    verify = f'test "$({echo.call[1:-1]})" = mine'
    task = Task("", verify=verify, allowed_domains={"verifier": echo.hosts}, **apart)
    (env := make_env(tasks=[task], warm_spares=False)).reset(options={"episode_id": "mine"})
    assert env.step("true" if "dense" in apart else "submit")[1] == 1


@on_namespace
def test_an_id_keeps_the_spare_and_may_go_to_one_member_of_a_group(make_envs):
    (envs := make_envs(2, **PLAIN, group_size=2, warm_spares=True)).reset()
    engine, other = envs.unwrapped._engine, envs.sandbox(0).episode_id
    (spare,) = engine._slots[1].spares
    envs.async_reset([1], options={"episode_id": "one"})
    envs.recv()
    assert engine.episode(1) is spare
    assert ids_of(envs) == [other, "one"]


@on_namespace
def test_ids_are_checked_before_any_env_is_reset(make_envs):
    (envs := make_envs(2, **PLAIN)).reset(options={"episode_id": "x" * 256})
    for bad in "", " a", "a ", "a\n", "a\r\nB: c", "é", "x" * 257, 1.5, True, b"ab", ["a"], {1, 2}:
        with pytest.raises(agentenv.AgentEnvError, match=r"episode.id"):
            envs.reset(options={"episode_id": bad})
    assert ids_of(envs) == ["x" * 256] * 2


@on_namespace
def test_a_borrowed_env_and_its_fork(backend):
    async def main():
        pool = aio.Pool("Terminal-v0", 2, backend=backend, **PLAIN)
        async with pool, pool.acquire() as env:
            await env.reset(options={"episode_id": "mine"})
            (child,) = await env.fork()
            return env.sandbox.episode_id, child.sandbox.episode_id

    own, childs = asyncio.run(main())
    assert (own, len(childs)) == ("mine", 32)


@on_namespace
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_recording_holds_the_ids(make_envs, make_env, closing, tmp_path, mode):
    envs = closing(agentenv.record(make_envs(2, **PLAIN, autoreset_mode=mode), tmp_path / "a"))
    envs.reset(options={"episode_id": ["mine", None]})
    envs.fork(0, [1])
    expected = ids_of(envs.unwrapped)
    envs.step(["submit"] * 2), envs.step(["true"] * 2)
    expected += ids_of(envs.unwrapped)
    envs.step(["submit"] * 2)
    assert [row["episode_id"] for row in read_rows(tmp_path / "a")] == expected

    env = closing(agentenv.record(make_env(**PLAIN), tmp_path / "b"))
    env.reset(options={"episode_id": 7}), env.step("submit")
    assert [row["episode_id"] for row in read_rows(tmp_path / "b")] == ["7"]
