"""Saving and loading through wrappers and pools, and what that does to a recording."""

import asyncio
import collections
import random
import signal
import threading
import time

import pytest

import agentenv
from agentenv import aio
from agentenv.engine.vector.single import MachineEnv
from agentenv.evaluation.trajectories import read_rows
from tests.evaluation.test_recording import replay
from tests.evaluation.test_recording_agents import TASK, names_of, unfinished
from tests.support import AMPLE, reap_orphans, start_python, write_files


@pytest.fixture
def tasks(tmp_path):
    return write_files(tmp_path / "tasks", {"out.toml": TASK})


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def url(tmp_path):
    return tmp_path / "saved"


def by_id(rows):
    return sorted((row["episode_id"], names_of(row)) for row in rows)


def test_after_a_kill_each_episode_goes_on_from_its_save_and_counts_once(tasks, run, url, capsys):
    code = f"""
        import agentenv, os
        envs = agentenv.make_vec("Terminal-v0", 3, tasks={str(tasks)!r}, autoreset_mode="Disabled")
        envs = agentenv.record(envs, {str(run)!r})
        envs.reset(seed=0, options={{"episode_id": ["goes on", "ends twice", "was over"]}})
        envs.step(["printf y >out", "echo first", "submit"])
        envs.sandbox(0).exec("printf e >>out")
        envs.save({str(url)!r})
        envs.sandbox(0).write("out", "undone")
        envs.send(["echo undone", "submit first"], [0, 1]), envs.recv(2)
        os.kill(os.getpid(), 9)
    """
    with start_python(code) as process:
        assert process.wait() == -signal.SIGKILL
    reap_orphans()
    envs = agentenv.make_vec("Terminal-v0", 3, tasks=tasks, autoreset_mode="Disabled")
    with agentenv.record(envs, run) as envs:
        assert envs.load(url)[1]["done"].tolist() == [False, False, True]
        assert by_id(unfinished(run)) == [("goes on", ["printf y >out", "exec"])]
        envs.fork(1, [2])
        envs.sandbox(0).exec("printf s >>out")
        assert envs.step(["submit", "submit second", "submit fork"])[1].tolist() == [1, 0, 0]
    assert sorted(map(names_of, read_rows(run))) == [
        ["echo first", "submit first"],
        ["echo first", "submit fork"],
        ["printf y >out", "exec", "exec", "submit"],
        ["submit"],
    ]
    assert list(run.glob("unfinished/*")) == []
    assert replay(capsys, run) == {"replayed": 4, "differences": []}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_episodes_that_began_after_the_save_count_once_and_keep_their_groups(tasks, run, url, mode):
    def play(steps, save_at):
        """One member takes two steps for an episode, and the other three."""
        options = {"tasks": tasks, "group_size": 2, "autoreset_mode": mode}
        with agentenv.record(agentenv.make_vec("Terminal-v0", 2, **options), run) as envs:
            envs.load(url) if url.exists() else envs.reset(seed=0)
            for step in steps:
                envs.step([f"echo >>n; [ $(wc -l <n) = {count} ] && submit" for count in (2, 3)])
                if step == save_at:
                    envs.save(url)

    play(range(9), save_at=0)
    play(range(1, 3), save_at=1)  # It saves before it has come to those that were undone.
    play(range(2, 12), save_at=None)
    rows = list(read_rows(run))
    counts = {2: 4, 3: 3} if mode == "NextStep" else {2: 6, 3: 4}
    assert collections.Counter(row["length"] for row in rows) == counts
    assert (len({row["episode_id"] for row in rows}), unfinished(run)) == (len(rows), [])
    assert len({(row["seed"], row["group"]) for row in rows}) == counts[2]


def test_forks_that_are_made_again_count_once_and_in_one_group(tasks, run, url):
    with agentenv.record(agentenv.make_vec("Terminal-v0", 3, tasks=tasks), run) as envs:
        envs.reset(seed=0), envs.save(url)
        for actions in (["true", "submit", "true"], ["submit"] * 3):
            envs.load(url), envs.fork(0, [1, 2]), envs.step(actions)
    groups = [row["group"] for row in read_rows(run)]
    assert (len(groups), len(set(groups)), all(groups)) == (3, 1, True)


def test_ids_that_a_trainer_repeats_still_count_after_a_load(tasks, run, url):
    def play(env):
        env.reset(seed=0, options={"episode_id": "problem"}), env.step("submit")

    with agentenv.record(agentenv.make("Terminal-v0", tasks=tasks), run) as env:
        play(env), env.save(url), play(env)
        assert env.load(url)[1]["done"]
        play(env)
        assert len(list(read_rows(run))) == 2
        play(env)
        assert len(list(read_rows(run))) == 3


def test_a_refused_load_leaves_the_record_and_a_new_folder_starts_at_the_save(
    tasks, run, url, tmp_path, capsys
):
    with agentenv.record(agentenv.vary(agentenv.make("Terminal-v0", tasks=tasks)), run) as env:
        env.reset(), env.step("echo yes >out"), env.save(url)
        with pytest.raises(FileNotFoundError):
            env.load(tmp_path / "none")
        env.step("submit")
    inner = agentenv.vary(agentenv.make("Terminal-v0", tasks=tasks))
    with agentenv.record(inner, other := tmp_path / "other") as env:
        env.load(url), env.step("submit"), env.reset(), env.step("submit")
    [whole], [part, _] = read_rows(run), read_rows(other)
    assert (names_of(whole), names_of(part)) == (["echo yes >out", "submit"], ["submit"])
    assert (part["first_step"], part["length"], part["episode_id"]) == (1, 2, whole["episode_id"])
    assert replay(capsys, other) == {"replayed": 1, "differences": []}


def test_a_record_that_went_another_way_is_not_joined_to_a_save(tasks, run, url):
    with agentenv.record(agentenv.make("Terminal-v0", tasks=tasks), run) as env:
        env.reset(), env.save(url, name="early"), env.step("echo one"), env.save(url, name="late")
        env.load(url, name="early"), env.step("echo other")
        env.load(url, name="late"), env.step("submit")
    [row] = read_rows(run)
    assert (row["first_step"], names_of(row)) == (1, ["submit"])


def test_a_borrowed_env_saves_and_loads_only_while_it_is_borrowed(tasks, run, url):
    with agentenv.record(agentenv.Pool("Terminal-v0", 2, tasks=tasks), run) as pool:
        with pool.acquire() as env:
            env.reset(options={"episode_id": "a"}), env.sandbox.write("out", "yes")
            env.save(url, name="a", state=["message"]), env.step("rm out")
        for call in (env.save, env.load):
            with pytest.raises(agentenv.UsageError, match="released"):
                call(url, name="a")
        with pool.acquire() as env:
            assert env.load(url, name="a")[1]["state"] == ["message"]
            assert env.step("submit")[1] == 1
    assert (by_id(read_rows(run)), unfinished(run)) == ([("a", ["write", "submit"])], [])


def test_aio_saves_and_loads_off_the_loop_and_bears_cancellation(tasks, run, url, monkeypatch):
    async def cancel_within(name, call):
        """The call's thread waits for the loop, which so must be free."""
        entered, may_go, real = threading.Event(), threading.Event(), getattr(MachineEnv, name)

        def held(*arguments, **options):
            entered.set()
            assert may_go.wait(AMPLE)
            return real(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(MachineEnv, name, held)
            task = asyncio.create_task(call)
            await asyncio.to_thread(entered.wait, AMPLE)
            task.cancel(), may_go.set()
            with pytest.raises(asyncio.CancelledError):
                await task

    async def play():
        async with agentenv.record(await aio.Pool("Terminal-v0", 1, tasks=tasks), run) as pool:
            async with pool.acquire() as env:
                await env.reset(options={"episode_id": "a"})
                await env.sandbox.write("out", "yes")
                await cancel_within("save", env.save(url, state=7))
                assert (await env.step("cat out; rm out"))[0] == "yes"
                await cancel_within("load", env.load(url))
                with pytest.raises(agentenv.UsageError):
                    await env.step("true")
            async with pool.acquire() as env:
                assert (await env.load(url))[1]["state"] == 7
                assert await env.sandbox.read("out") == b"yes"
                return (await env.step("submit"))[1]

    assert asyncio.run(play()) == 1
    assert (by_id(read_rows(run)), unfinished(run)) == ([("a", ["write", "read", "submit"])], [])


def test_numeric_gives_numbers_after_a_load(tasks, url):
    for make in (agentenv.make, agentenv.make_vec):
        with agentenv.numeric(make("Terminal-v0", tasks=tasks), ["ls"]) as env:
            observation, _ = env.reset()
            env.save(url)
            assert env.load(url)[0].tolist() == observation.tolist()


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_trainer_that_is_killed_at_random_records_each_episode_once(tasks, run, url, capsys):
    code = f"""
        import agentenv, contextlib
        envs = agentenv.make_vec("Terminal-v0", 4, tasks={str(tasks)!r}, group_size=2)
        envs = agentenv.record(envs, {str(run)!r})
        try:
            _, info = envs.load({str(url)!r})
            step = info["state"][0]
        except FileNotFoundError:
            envs.reset(seed=0), envs.save({str(url)!r}, state=[step := 0] * 4)
        while step < 120:
            print(flush=True)
            with contextlib.suppress(agentenv.UsageError):  # as if it was loaded at its end
                envs.sandbox(step % 4).exec("echo >>calls")
            envs.step([f"echo >>n; cat calls | wc -l; [ $(wc -l <n) = {{n}} ] && submit"
                       for n in (1, 3, 4, 7)])
            if (step := step + 1) % 7 == 0:
                envs.save({str(url)!r}, state=[step] * 4)
    """
    status, kills = None, -1
    while status != 0:
        with start_python(code) as process:
            if all(process.stdout.readline() for _ in range(random.randint(1, 25))):
                time.sleep(random.uniform(0, 0.03))
                process.kill()
            status, kills = process.wait(), kills + 1
        assert status in (0, -signal.SIGKILL)
        reap_orphans()
    rows = list(read_rows(run))
    assert collections.Counter(row["length"] for row in rows) == {1: 60, 3: 30, 4: 24, 7: 15}
    assert len({row["episode_id"] for row in (*rows, *unfinished(run))}) == 129 + 4
    assert [row["length"] for row in unfinished(run)] == [0] * 4  # The last step began these.
    assert replay(capsys, run) == {"replayed": 129, "differences": []}
    print(kills, "kills")
