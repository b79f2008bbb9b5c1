"""While one env's slow work is stuck, every call returns, and the other envs go on."""

import asyncio
import os
import sys
import threading
import time

import pytest

import agentenv
from agentenv import Task, aio
from agentenv.tasks import uploads
from tests.support import AMPLE, BRIEFLY, EMULATED, descendants, eventually, sleepers, write_files

QUICK = Task(
    "Say yes.", name="quick", tests={"check": 'test "$ANSWER" = yes'}, verify=". /tests/check"
)

pytestmark = pytest.mark.slow_when_emulated


def play_beside(envs, other=1):
    """A whole episode of the other env, from its reset to its reward, while env 0 is stuck."""
    assert 0 not in envs.recv(timeout=0.01)[4]["env_id"]
    envs.async_reset([other], options={"task": QUICK})
    assert envs.recv()[0] == ("Say yes.",)
    envs.send(["submit yes"], [other])
    _, rewards, _, _, info = envs.recv()
    assert (rewards.tolist(), info["env_id"].tolist()) == ([1], [other])


def test_a_stuck_set_up(make_envs, gate):
    slow = Task("Slow.", setup=gate.script, setup_timeout=AMPLE, allowed_domains=gate.domains)
    envs = make_envs(2, tasks=[slow], warm_spares=False)
    envs.reset(options={"task": QUICK})
    envs.step(["submit", ""])
    envs.send([None], [0])  # The autoreset draws the slow task.
    eventually(lambda: gate.arrivals)
    play_beside(envs)
    gate.open()
    assert envs.recv()[0] == ("Slow.",)


@pytest.mark.parametrize("field", ["files", "tests"])
def test_a_stuck_upload(make_envs, gate, monkeypatch, tmp_path, field):
    read = uploads.read_host_path
    monkeypatch.setattr(uploads, "read_host_path", lambda path: gate.wait() or read(path))
    source = write_files(tmp_path, {"word": "sent"}) / "word"
    task = Task("", verify="grep -qs sent word /tests/word", **{field: {"word": source}})
    envs = make_envs(2, warm_spares=False)
    envs.async_reset([0], options={"task": task})
    if field == "tests":
        envs.recv(), envs.send(["submit"], [0])
    eventually(lambda: envs.recv(timeout=0) and gate.arrivals)
    play_beside(envs)
    gate.open()
    if field == "files":
        envs.recv(), envs.send(["submit"], [0])
    assert envs.recv()[1].tolist() == [1]


@pytest.mark.heavy_when_emulated
@pytest.mark.timeout(900)
def test_a_stuck_build_and_a_failed_one(make_envs, tmp_path):
    files = {"stuck/Dockerfile": "FROM agentenv/minimal\nRUN sleep 9999", "bad/Dockerfile": "OOPS"}
    write_files(tmp_path, files)
    envs = make_envs(2, tasks=[Task("", name="bad", image=tmp_path / "bad")], warm_spares=False)
    envs.async_reset([0], options={"task": Task("", image=tmp_path / "stuck")})
    if envs.backend == "namespace":
        eventually(sleepers)
    play_beside(envs)

    envs.send([None], [1])
    assert envs.recv()[4]["task"].tolist() == ["bad"]
    envs.send(["ls"], [1])
    assert envs.recv()[4]["failure_reason"].tolist() == ["setup_fault"]
    envs.close()
    eventually(lambda: not descendants())


def test_stuck_judges_run_together_and_recv_keeps_its_time_out(make_envs, gate):
    size = 2 if EMULATED else 8
    task = Task("", reward=lambda outcome: gate.wait() or outcome.read("score") == b"1\n")
    envs = make_envs(size + 1, tasks=[task], reward_workers=size, warm_spares=False)
    envs.reset()
    envs.send(["echo 1 >score; submit"] * size, range(size))
    eventually(lambda: not len(envs.recv(timeout=0.01)[0]) and len(gate.arrivals) == size)
    play_beside(envs, other=size)
    gate.open()
    assert envs.recv(size)[1].tolist() == [1] * size
    assert threading.current_thread() not in gate.arrivals


def test_no_more_judges_run_than_there_are_workers():
    running, most = set(), []

    def reward(outcome):
        running.add(outcome.seed)
        outcome.read("/etc/hosts")
        most.append(len(running))
        running.remove(outcome.seed)
        return 1

    options = {"backend": "namespace", "tasks": [Task("", reward=reward)], "reward_workers": 1}
    with agentenv.make_vec("Terminal-v0", 6, **options) as envs:
        envs.reset(seed=0)
        assert (envs.step(["submit"] * 6)[1].tolist(), most) == ([1] * 6, [1] * 6)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_async_judges_run_together(make_envs, is_wrapped):
    barrier, calls = asyncio.Barrier(2), []

    async def judge(outcome):
        calls.append(outcome)
        if len(calls) <= 2:  # The one that raises is called again.
            await barrier.wait()
        return {"reward": 1 / int(outcome.read("number"))}

    task = Task("", reward=(lambda outcome: judge(outcome)) if is_wrapped else judge)
    envs = make_envs(2, tasks=[task], warm_spares=False)
    envs.reset()
    envs.send(["echo 4 >number; submit"], [0])
    eventually(lambda: not len(envs.recv(timeout=0.01)[0]) and barrier.n_waiting)
    envs.send(["echo 0 >number; submit"], [1])
    _, rewards, _, _, info = envs.recv(2)
    results = dict(
        zip(info["env_id"], zip(rewards, info["reward_reason"], strict=True), strict=True)
    )
    assert (results[0][0], results[1][0], "ZeroDivisionError" in results[1][1]) == (0.25, 0, True)


def test_a_reset_and_close_do_not_wait_for_a_judge(make_envs, gate):
    task = Task("", reward=lambda outcome: gate.wait() or 1)
    envs = make_envs(1, tasks=[task], reward_workers=2, warm_spares=False)
    for waiting in (1, 2):
        envs.reset(), envs.send(["submit"])
        eventually(lambda n=waiting: not len(envs.recv(timeout=0)[0]) and len(gate.arrivals) == n)
    envs.close()
    assert not descendants()


def test_an_aio_judge_runs_on_the_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def judge(outcome):
            return asyncio.get_running_loop() is loop

        options = {"backend": "namespace", "tasks": [Task("", reward=judge)]}
        async with aio.Pool("Terminal-v0", 1, **options) as pool, pool.acquire() as env:
            await env.reset()
            return (await env.step("submit"))[1]

    assert asyncio.run(main()) == 1


@pytest.mark.heavy_when_emulated
@pytest.mark.timeout(900)
def test_spares_that_wait_run_together_hold_no_thread_and_delay_nothing(make_envs, gate):
    size = 4 * len(os.sched_getaffinity(0)) + 4 if EMULATED else 100
    slow = Task("", setup=gate.script, setup_timeout=900, allowed_domains=gate.domains)
    envs = make_envs(size, tasks=[slow])
    envs.reset(options={"task": QUICK})
    for env_id in range(size):  # as after a reset that names no task
        envs._engine._slots[env_id]._explicit_in_a_row = 0
        envs._engine.prefetch(env_id)
    eventually(lambda: len(gate.arrivals) == size)
    eventually(lambda: not any(map(is_busy_worker, threading.enumerate())))
    assert envs.step(["submit yes"] * size)[1].all()


def is_busy_worker(thread):
    frame = sys._current_frames().get(thread.ident)
    return thread.name == "agentenv-worker" and frame and frame.f_code.co_name != "_serve"


def test_the_clock_starts_when_the_trainer_gets_the_instruction(make_envs, gate):
    """The quick env is ready long before the other, but is no older once the reset returns."""
    slow = Task("", setup=gate.script, setup_timeout=AMPLE, allowed_domains=gate.domains)
    envs = make_envs(2, warm_spares=False)

    def open_late():
        eventually(lambda: envs._engine.table.ready)
        time.sleep(BRIEFLY)
        gate.open()

    (opener := threading.Thread(target=open_late)).start()
    envs.reset(options={"task": [QUICK, slow]})
    assert envs._engine.table.age_ms(0) <= envs._engine.table.age_ms(1)
    opener.join()
