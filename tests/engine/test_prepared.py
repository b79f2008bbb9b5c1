"""Snapshots of `prepare`, which all envs of a process share."""

import pytest

import agentenv
from agentenv import Task
from agentenv.machines.provisioning import snapshot_cache
from tests.support import AMPLE, eventually, write_files


def tasks(count):
    return [Task("", prepare=f"echo {number} $SRANDOM >prepared") for number in range(count)]


def prepared(env, task):
    env.reset(options={"task": task})
    return env.step("cat prepared")[0]


def test_a_hundred_tasks_are_prepared_once_for_all_envs():
    options = {"backend": "namespace", "step_timeout": AMPLE}
    with (
        agentenv.make("Terminal-v0", **options) as env,
        agentenv.Pool("Terminal-v0", 2, **options) as pool,
    ):
        first = [prepared(env, task) for task in tasks(100)]
        with pool.acquire() as one, pool.acquire() as other:
            again = [prepared((one, other)[at % 2], task) for at, task in enumerate(tasks(100))]
    assert (again, len(set(first))) == (first, 100)


@pytest.mark.slow
def test_what_memory_cannot_hold_is_spilled_and_goes_with_the_last_env(make_env, monkeypatch):
    monkeypatch.setattr(snapshot_cache, "MEMORY_SHARE", 0)
    env = make_env(warm_spares=False)
    first = [prepared(env, task) for task in tasks(2)]
    cache = env._engine._local._provisioner.jobs.scheduler.service(snapshot_cache.SnapshotCache)
    eventually(lambda: len(cache._disk) == 2)
    ours = cache._folder
    assert ([prepared(env, task) for task in tasks(2)], len(cache._memory)) == (first, 0)
    env.close()
    assert not ours.exists()


@pytest.mark.heavy_when_emulated
def test_a_stuck_disk_holds_up_new_snapshots_and_nothing_else(make_envs, monkeypatch, gate):
    monkeypatch.setattr(snapshot_cache, "MEMORY_SHARE", 0)
    copy = snapshot_cache.copy_sparse
    monkeypatch.setattr(snapshot_cache, "copy_sparse", lambda *files: (gate.wait(), copy(*files)))
    envs, (old, new) = make_envs(2, warm_spares=False), tasks(2)
    envs.reset(options={"task": old})
    envs.async_reset([0], options={"task": new})
    envs.async_reset([1], options={"task": old})
    assert envs.recv(1)[4]["env_id"].tolist() == [1]
    assert envs.recv(timeout=0.5)[4]["env_id"].tolist() == []
    gate.open()
    assert envs.recv()[4]["env_id"].tolist() == [0]


def test_what_the_disk_cannot_hold_is_prepared_again(monkeypatch):
    monkeypatch.setattr(snapshot_cache, "MEMORY_SHARE", 0)
    monkeypatch.setattr(snapshot_cache, "DISK_SHARE", 0)
    (task,) = tasks(1)
    with agentenv.make("Terminal-v0", backend="namespace", warm_spares=False) as env:
        first = prepared(env, task)
        eventually(lambda: prepared(env, task) != first)


def test_a_new_env_sees_files_that_have_changed(tmp_path, closing):
    task = Task("", files={"data": tmp_path / "data"}, prepare="cp data/word prepared")
    for word in ("old", "newer"):
        write_files(tmp_path, {"data/word": word})
        assert prepared(closing(agentenv.make("Terminal-v0", backend="namespace")), task) == word
