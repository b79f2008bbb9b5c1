"""Replies through the page that the host shares with a namespace machine's guest agent."""

import asyncio
import random
from pathlib import Path

import pytest

from agentenv import aio
from tests.support import agent_pid, descendants, machine_of

pytestmark = pytest.mark.parametrize("backend", ["namespace"])


def name_of(pid):
    return Path(f"/proc/{pid}/comm").read_text()


def has_mailbox(pid):
    return "memfd:mailbox" in Path(f"/proc/{pid}/maps").read_text()


def test_every_reply_is_right_whichever_way_it_comes(make_envs):
    envs, rng = make_envs(8, max_episode_steps=None), random.Random(0)
    envs.reset()
    idle, expected = list(range(8)), {}
    for _ in range(300):
        actions = []
        for env_id in idle:
            size, status = rng.choice([0, 1, 30, 4063, 4064, 4065, 9000]), rng.randrange(3)
            delay = "sleep 0.002;" if rng.random() < 0.05 else ""
            actions.append(f"{delay} printf %{size}s; f() {{ return {status}; }}; f")
            expected[env_id] = " " * size, status
        envs.send(actions, idle)
        texts, *_, info = envs.recv(rng.choice([1, 3, 8]), rng.choice([None, None, 0]))
        idle = info["env_id"].tolist()
        assert list(zip(texts, info["exit_code"], strict=True)) == [expected[i] for i in idle]


def test_the_policy_cannot_reach_it_and_a_submission_is_seen(make_env):
    env = make_env()
    env.reset()
    for _ in range(8):
        env.step("exit")
    env.step("sleep 999 &")
    agent = agent_pid(machine_of(env))
    assert has_mailbox(agent)
    programs = [pid for pid in descendants(agent) if "guest-agent" not in name_of(pid)]
    assert programs
    assert not any(map(has_mailbox, programs))
    assert env.step("head -c 1 /proc/1/maps /proc/1/mem 2>&- | grep -vc '^==\\|^$'")[0] == "0\n"
    assert env.step("submit yes")[1:3] == (1, True)
    env.reset()
    assert not has_mailbox(agent_pid(machine_of(env)))


def test_a_coroutine_is_woken_by_each_reply(defaults, monkeypatch):
    monkeypatch.setattr("agentenv.aio.waiting.POLL_SECONDS", 9999)

    async def main():
        async with aio.Pool("Terminal-v0", 1, **defaults) as pool, pool.acquire() as env:
            await env.reset()
            return [(await env.step(f"sleep 0.00{n % 2 * 5}; echo {n}"))[0] for n in range(12)]

    assert asyncio.run(main()) == [f"{n}\n" for n in range(12)]
