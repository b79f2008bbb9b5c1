"""Saved episodes and snapshots on a real S3 server, whose requests can be slow, fail or be cut."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import agentenv
from tests.support import AMPLE, descendants, eventually, reap_orphans, start_python

pytestmark = pytest.mark.isolated

OPTIONS = {"backend": "namespace", "step_timeout": AMPLE, "warm_spares": False}


@pytest.fixture
def envs(s3, closing):
    """Saved once, and changed since."""
    envs = closing(agentenv.make_vec("Terminal-v0", 2, **OPTIONS))
    envs.reset()
    envs.step(["echo saved >word; head -c 1M /dev/urandom >noise"] * 2)
    envs.save(s3.url)
    envs.step(["echo later >word"] * 2)
    s3.reset()
    return envs


def words(envs):
    return {each.strip() for each in envs.step(["cat word"] * 2)[0]}


def test_it_sends_only_changes_and_outlasts_passing_faults(envs, s3):
    faults = [
        s3.inject("PUT .*/packs/", times=1, status=503),
        s3.inject("PUT .*/save.json", times=1, cut="request"),
    ]
    envs.save(s3.url)
    assert sum(each.uploaded for each in s3.requests) < 100_000
    faults += [
        s3.inject("GET .*/packs/", times=1, cut="response"),
        s3.inject("GET .*/save.json", times=1, status=500),
    ]
    envs.reset()
    envs.load(s3.url)
    assert (words(envs), [each.hits for each in faults]) == ({"later"}, [1] * 4)


def test_lasting_faults_are_named_and_harm_neither_the_save_nor_the_episodes(envs, s3):
    for pattern, how in [("packs/", {"status": 403}), ("save.json", {"cut": "request"})]:
        s3.inject(f"PUT .*/{pattern}", **how)
        with pytest.raises(agentenv.HostError, match=f"Could not save to {s3.url}"):
            envs.save(s3.url)
        s3.reset()
    for pattern, how in [("packs/", {"cut": "response"}), ("save.json", {"status": 403})]:
        s3.inject(f"GET .*/{pattern}", **how)
        with pytest.raises(agentenv.HostError, match=f"Could not read the save at {s3.url}"):
            envs.load(s3.url)
        s3.reset()
    assert words(envs) == {"later"}
    envs.load(s3.url)
    assert words(envs) == {"saved"}


def test_episodes_play_on_during_a_slow_save(envs, s3):
    box, slow = envs.sandbox(0), s3.inject("PUT .*/packs/", delay=AMPLE)
    with ThreadPoolExecutor(1) as thread:
        saving = thread.submit(envs.save, s3.url)
        eventually(lambda: slow.hits)
        assert box.exec("echo meanwhile >word; cat word").stdout == b"meanwhile\n"
        assert not saving.done()
        slow.lift()
        saving.result()
    envs.load(s3.url)
    assert words(envs) == {"later"}


def test_a_trainer_that_is_killed_in_a_save_leaves_the_last(envs, s3):
    others, last_write = descendants(), s3.inject("PUT .*/save.json", delay=AMPLE, status=500)
    with start_python(f"""
        import agentenv
        envs = agentenv.make_vec("Terminal-v0", 2, **{OPTIONS})
        envs.load({s3.url!r})
        envs.step(["echo killed >word"] * 2)
        envs.save({s3.url!r})
    """) as trainer:
        eventually(lambda: last_write.hits)
        trainer.kill()
    reap_orphans(besides=others)
    agentenv.Sandbox(backend="namespace", mem_size_mib=99).close()  # It sweeps up the cgroups.
    s3.reset()
    envs.load(s3.url)
    assert words(envs) == {"saved"}


def test_a_snapshot_goes_to_another_host(s3, tmp_path, request):
    import s3fs

    with agentenv.Sandbox(backend="namespace") as box:
        for word in ("first", "second"):
            s3.reset()
            box.run(f"word={word}")
            box.snapshot().save(s3.url)
        assert not s3.matching("/layers/")
        box.snapshot().save(tmp_path / "folder")
    s3fs.S3FileSystem().put(f"{tmp_path}/folder/", f"{s3.url}/copy/", recursive=True)

    request.getfixturevalue("own_cache")
    for url in (s3.url, f"{s3.url}/copy"):
        with agentenv.Sandbox(snapshot_path=url) as box:
            assert box.run("echo $word").output == "second\n"
    with pytest.raises(FileNotFoundError):
        agentenv.Snapshot.load(f"{s3.url}/none")
    with (
        agentenv.make("Terminal-v0", **OPTIONS) as env,
        pytest.raises(agentenv.SnapshotError, match="holds a snapshot, not episodes"),
    ):
        env.load(s3.url)
