"""Recordings of pools, of sandbox calls, and of episodes that do not finish."""

import asyncio
import io
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import agentenv
from agentenv import aio
from agentenv.cli import main
from agentenv.evaluation import calls
from agentenv.evaluation.overview import Overview
from agentenv.evaluation.recorded_episode import events_of, is_unfinished, locate_all
from agentenv.evaluation.trajectories import read_rows
from tests.evaluation.test_recording import files_cannot_grow, replay
from tests.support import reap_orphans, start_python, write_files

TASK = """
instruction = "Put yes in out."
verify = 'test "$(cat out)" = yes'
"""
SAME = {"replayed": 1, "differences": []}


@pytest.fixture
def tasks(tmp_path):
    return write_files(tmp_path / "tasks", {"out.toml": TASK})


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def env(tasks, run):
    with agentenv.record(agentenv.make("Terminal-v0", tasks=tasks), run) as env:
        env.reset(seed=1)
        yield env


def names_of(row):
    """Its actions and the names of its calls, in order."""
    return [event.get("call") or event["action"] for event in events_of(row)][1:]


def calls_of(row):
    return [event for event in events_of(row) if "call" in event]


def unfinished(run):
    return [row for _, row in locate_all(run) if is_unfinished(row)]


def test_every_call_is_kept_in_order_and_replays_without_the_hosts_files(
    env, run, tmp_path, capsys
):
    source = write_files(tmp_path / "kit", {"bin/say": "#!/bin/sh\nprintf y", "data": b"\xff\0"})
    (source / "bin/say").chmod(0o775)
    (source / "link").symlink_to("/etc")
    box = env.unwrapped.sandbox
    box.upload(source, "kit")
    env.step("kit/bin/say >a")
    box.mkdir("d"), box.write("d/b", b"e\xff"), box.move("d/b", target="b")
    box.exec(["sh", "-c", "cat a - >out; echo $X >&2"], input="es", env={"X": "é"}, timeout=60)
    box.remove("d", recursive=True), box.read("b"), box.listdir("kit"), box.stat("kit/bin/say")
    box.download("out", tmp_path / "out")
    with pytest.raises(FileNotFoundError):
        box.read("missing")
    with pytest.raises(agentenv.ArgumentTypeError):
        box.exec(7)
    assert env.step("submit")[1] == 1
    assert box.read("out") == b"yes"
    (source / "bin/say").unlink(), (tmp_path / "out").unlink()

    [row] = read_rows(run)
    assert " ".join(names_of(row)) == (
        "upload kit/bin/say >a mkdir write move exec remove read listdir stat download read submit"
    )
    assert (row["length"], len(row["steps"]), row["episode_id"]) == (2, 3, box.episode_id)
    assert (calls_of(row)[4]["stderr"], "missing" in calls_of(row)[-1]["error"]) == ("é\n", True)
    assert (replay(capsys, run), (tmp_path / "out").exists()) == (SAME, False)


def test_a_process_that_is_driven_through_its_streams_replays(env, run, capsys):
    with env.sandbox.spawn("while read w; do printf $w >>out; echo got $w; done; exit 3") as agent:
        lines = io.TextIOWrapper(agent.stdout)
        for word in "yes":
            agent.stdin.write(f"{word}\n".encode())
            assert (lines.readline(), agent.poll()) == (f"got {word}\n", None)
        agent.stdin.close()
        assert (lines.read(), agent.wait(), agent.poll()) == ("", 3, 3)
    with env.sandbox.spawn("exec sleep 999", pty=(10, 10)) as sleeper:
        with pytest.raises(agentenv.ProcessTimeoutError):
            sleeper.wait(0)
        sleeper.resize(20, 20), sleeper.kill(signal.SIGTERM)
        assert sleeper.wait() == -signal.SIGTERM
    assert env.step("submit")[1] == 1
    [row] = read_rows(run)
    assert names_of(row)[:4] == ["spawn", "stdin", "stdout", "stdin"]
    assert replay(capsys, run) == SAME


def test_a_process_that_nobody_waits_for_gets_its_time(env, run, tmp_path, capsys):
    agent = env.sandbox.spawn("sleep 0.2; echo yes >out")
    agent._inner.wait()  # The recording sees only that time passes.
    time.sleep(0.2)
    assert env.step("submit")[1] == 1
    [file] = run.glob("episodes/*")
    row = json.loads(file.read_text())
    row["steps"][1]["elapsed"] += 600  # so that a busy host changes nothing
    file.write_text(json.dumps(row) + "\n")
    assert (names_of(row), replay(capsys, run)) == (["spawn", "submit"], SAME)


def test_replay_names_the_call_that_differs_or_compares_only_rewards(env, run, tasks, capsys):
    env.step("true"), env.sandbox.write("out", "yes"), env.sandbox.exec("echo $SRANDOM")
    env.step("submit")
    [found] = replay(capsys, run)["differences"]
    assert (found["step"], found["call"], found["what"][:19]) == (1, 2, "The output of exec ")
    assert replay(capsys, run, "--ignore-output") == SAME
    (tasks / "out.toml").write_text(TASK.replace("= yes", "= no"))
    [found] = replay(capsys, run, "--ignore-output")["differences"]
    assert found["what"] == "The reward is 0, and was 1.0."


def test_large_inputs_are_kept_once_and_outputs_are_cut(env, run, capsys, monkeypatch):
    large = "line\n" * (1 << 19)
    env.sandbox.write("a", large), env.sandbox.write("b", large)
    assert len(env.sandbox.exec("cat a").stdout) == len(large)
    with env.sandbox.spawn("cat b") as process:
        assert sum(map(len, iter(lambda: process.stdout.read(50_000), b""))) == len(large)
    env.step("submit")
    [row], [file] = read_rows(run), run.glob("files/*")
    _, _, execution, _, *reads, _ = calls_of(row)
    assert (file.read_text(), "bytes cut" in execution["output"]) == (large, True)
    assert len(execution["output"]) <= calls.MAX_TEXT_BYTES
    assert sum(len(read["output"]) for read in reads) == calls.MAX_STREAM_BYTES
    assert replay(capsys, run) == SAME

    monkeypatch.setattr(calls, "MAX_INPUT_BYTES", 1 << 20)
    env.reset(), env.sandbox.write("c", large + "."), env.step("submit")
    [found] = replay(capsys, run, "--episode", 1)["differences"]
    assert found["what"] == "The write failed: Its input of 2,621,441 bytes was not kept"


def test_a_vector_envs_calls_go_to_their_own_episodes_and_to_forks(tasks, run, capsys):
    with agentenv.record(agentenv.make_vec("Terminal-v0", 3, tasks=tasks), run) as envs:
        envs.reset(seed=0, options={"episode_id": ["a", "b", "c"]})
        envs.sandbox(0).write("out", "y"), envs.sandbox(1).mkdir("x"), envs.sandbox(2).stat(".")
        envs.fork(0, [2])
        envs.sandbox(2).exec("printf es >>out")
        assert envs.step(["submit"] * 3)[1].tolist() == [0, 0, 1]
    assert [names_of(row)[:-1] for row in read_rows(run)] == [
        ["write"],
        ["mkdir"],
        ["write", "exec"],
    ]
    assert [(row["episode_id"], names_of(row)) for row in unfinished(run)] == [("c", ["stat"])]
    assert replay(capsys, run) == {"replayed": 3, "differences": []}


def test_a_pool_records_the_episodes_of_all_its_threads(tasks, run, capsys):
    def play(number):
        with pool.acquire() as env:
            env.reset(seed=number, options={"episode_id": number})
            env.sandbox.write("out", "yes" if number % 2 else "no")
            return env.step("submit")[1]

    with agentenv.record(agentenv.Pool("Terminal-v0", 2, tasks=tasks), run) as pool:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(play, range(6))) == [0, 1] * 3
        (env := pool.acquire()).reset(), env.step("returned"), pool.release(env), pool.log(loss=1)
        with pytest.raises(agentenv.ArgumentError, match="not on loan"):
            pool.release(env)
        (env := pool.acquire()).reset(), env.step("open")
    rewards = {int(row["episode_id"]): row["reward"] for row in read_rows(run)}
    assert rewards == {number: number % 2 for number in range(6)}
    assert [names_of(row) for row in unfinished(run)] == [["returned"], ["open"]]
    assert (len(list(read_rows(run, "scalars"))), replay(capsys, run)["differences"]) == (1, [])


def test_an_aio_pool_records_calls_forks_and_what_is_cancelled(tasks, run, tmp_path, capsys):
    async def play():
        pool = agentenv.record(aio.Pool("Terminal-v0", 3, tasks=tasks), run)
        with pytest.raises(agentenv.UsageError, match="not open"):
            pool.acquire()
        async with pool, pool.acquire() as env:
            await env.reset(seed=2)
            await env.sandbox.upload(write_files(tmp_path / "kit", {"out": "y"}), ".")
            async with env.sandbox.spawn("tee -a out") as process:
                await process.stdin.write("e")
                await process.stdin.close()
                assert ([line async for line in process.stdout], await process.wait()) == (
                    [b"e"],
                    0,
                )
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(env.sandbox.exec("sleep 999"), 0.05)
            right, cancelled = await env.fork(2, processes="drop")
            async with right, cancelled:
                await right.sandbox.exec("printf s >>out")
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(cancelled.step("sleep 999"), 0.05)
                return [(await each.step("submit"))[1] for each in (env, right)]

    assert asyncio.run(play()) == [0, 1]
    (first, second), [third] = read_rows(run), unfinished(run)
    shared = [
        "upload",
        "spawn",
        "stdin",
        "stdin.close",
        "stdout",
        "stdout",
        "wait",
        "close",
        "exec",
    ]
    assert [names_of(row) for row in (first, second, third)] == [
        [*shared, "submit"],
        [*shared, "exec", "submit"],
        shared,
    ]
    assert first["group"] == second["group"] == third["group"] != ""
    assert len({row["episode_id"] for row in (first, second, third)}) == 3
    assert replay(capsys, run) == {"replayed": 2, "differences": []}


def test_unfinished_episodes_outlast_a_reset_and_a_close_and_count_in_no_figure(env, run, capsys):
    env.step("echo yes >out; submit")
    env.reset(options={"episode_id": "cut"}), env.step("echo one")
    with pytest.raises(agentenv.ArgumentError):
        env.reset(seed=-1)
    env.sandbox.exec("echo in-a-$((1+1))", env={"KEY": "secret"})
    env.reset(), env.reset(), env.step("echo two"), env.close()
    assert [names_of(row) for row in unfinished(run)] == [["echo one", "exec"], ["echo two"]]
    assert {row["failure_reason"] for row in unfinished(run)} == {"unfinished"}
    figures = Overview(run).figures
    assert (figures["episodes"], figures["success_rate"], len(list(read_rows(run)))) == (1, 1, 1)
    assert replay(capsys, run) == replay(capsys, run, "--id", "cut") == SAME
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert ("2 still running" in page, "in-a-2" in page, "secret" in page) == (True, True, False)


def test_they_outlast_a_kill(tasks, run):
    code = f"""
        import agentenv, os
        envs = agentenv.make_vec("Terminal-v0", 3, tasks={str(tasks)!r})
        envs = agentenv.record(envs, {str(run)!r})
        envs.reset(options={{"episode_id": ["done", "on", "first"]}})
        envs.send(["submit", "echo on", "sleep 999"]), envs.recv(2), envs.sandbox(1).mkdir("x")
        os.kill(os.getpid(), 9)
    """
    with start_python(code) as process:
        assert process.wait() == -signal.SIGKILL
    reap_orphans()
    agentenv.record(agentenv.make("Terminal-v0", tasks=tasks), run).close()
    [done], [on, _] = read_rows(run), sorted(run.glob("unfinished/*"))
    # As after a kill in the middle of a line, and after one between a row and its journal's removal
    on.with_stem(done["record"]).write_bytes(on.read_bytes())
    on.write_bytes(on.read_bytes() + b'{"action": "cut in the mid')
    kept = {row["episode_id"]: names_of(row) for row in unfinished(run)}
    assert (kept, len(unfinished(run))) == ({"on": ["echo on", "mkdir"], "first": []}, 2)
    assert main(["report", str(run)]) == 0
    on.write_bytes(on.read_bytes() + b"\n")
    with pytest.raises(agentenv.ArgumentError, match=f"{on} is damaged"):
        unfinished(run)


def test_a_step_that_a_full_disk_refuses_is_written_with_the_next(env, run):
    with files_cannot_grow(), pytest.raises(agentenv.HostError, match="File too large"):
        env.step("echo one")
    env.step("echo two")
    assert [names_of(row) for row in unfinished(run)] == [["echo one", "echo two"]]


def test_an_episode_leaves_no_journal_and_no_open_file(env, run):
    for _ in range(3):
        env.step("true"), env.step("submit"), env.reset()
    env.close()
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    assert [*run.glob("unfinished/*"), *(link for link in links if str(run) in link)] == []
