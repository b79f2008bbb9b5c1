"""A cache on a network file system, where a lock on a directory does not reach other hosts."""

import fcntl
import json

import pytest

import agentenv
from agentenv._host import mounts, storage
from agentenv._host.storage import OwnedDirectory, build_once
from agentenv._host.userns.ids import choose_id_map
from agentenv.cli import main


@pytest.fixture(autouse=True)
def on_nfs(monkeypatch, own_cache):
    own_cache.mkdir()
    table = [*mounts.read_mounts(), mounts.Mount(own_cache, "nfs4", frozenset())]
    monkeypatch.setattr(mounts, "read_mounts", lambda: table)


def test_a_host_sweeps_its_own_dead_folders_and_no_others(own_cache, monkeypatch):
    with OwnedDirectory(own_cache) as live:
        fcntl.flock(live.fd, fcntl.LOCK_UN)  # as another host sees it
        with monkeypatch.context() as other_host:
            other_host.setattr(storage, "_host_tag", lambda: "0" * 8)
            OwnedDirectory(own_cache).close()
        assert live.path.exists()
        OwnedDirectory(own_cache).close()
        assert not live.path.exists()


def test_a_build_that_another_host_ends_first_is_no_failure(own_cache):
    def build(draft):
        for folder, builder in [(draft, "ours"), (own_cache / "target", "theirs")]:
            (folder / builder).mkdir(parents=True)

    assert [path.name for path in build_once(own_cache / "target", build).iterdir()] == ["theirs"]


def test_guests_ids_stay_off_it_and_pruning_is_refused(own_cache, nothing_is_left, capsys):
    with agentenv.Sandbox() as box:
        assert box.run("echo works").output == "works\n"
        local, shared = (len(list(each.rglob("tree-*"))) for each in (nothing_is_left, own_cache))
    assert (local, shared) == ((1, 0) if choose_id_map().count > 1 else (0, 1))

    assert main(["image", "prune", "--all"]) == 1
    assert "The cache is on nfs4" in capsys.readouterr().err
    main(["doctor", "--json"])
    checks = {check["check"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert (checks["cache"]["status"], checks["namespace backend"]["status"]) == ("limited", "ok")
