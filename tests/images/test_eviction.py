"""The cache's limit."""

import gc
import os
import shutil

import pytest

import agentenv
from agentenv.images.cache import eviction, inventory
from agentenv.images.cache.staging import Staging
from tests.images.layers import (
    MIB,
    SIZE,
    assert_is_sound,
    files_named,
    listed,
    name_in,
    tar_of,
)

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def make_room_for(push, monkeypatch):
    """Sets a limit for so many images beside their base. One more is being unpacked."""
    monkeypatch.setattr(eviction, "_LOW_WATERMARK", 1)

    def make_room_for(count):
        name_in(base := push())
        size = inventory.fullness()[0] + (count + 1) * SIZE
        monkeypatch.setenv("AGENTENV_CACHE_LIMIT", f"{size // MIB + 2}M")
        return base

    return make_room_for


def test_the_least_recently_used_go_and_come_back(push, make_room_for, own_cache):
    base, (a, b, c) = make_room_for(2), (push(files_named(name)) for name in "abc")
    assert [name_in(image) for image in (a, b, a, c)] == list("abac")
    assert listed() == {base, a, c}
    assert name_in(b) == "b"
    used, limit = inventory.fullness()
    assert (listed(), used <= limit) == ({base, b, c}, True)
    assert_is_sound(own_cache)


def test_what_is_in_use_tagged_or_irreplaceable_stays(
    push, image_command, monkeypatch, tmp_path, caplog
):
    used, tagged, by_id, other = (push({"name": name}) for name in "abcd")
    image_command("build", tagged, "--tag", "mine")
    name_in(image_id := image_command("build", by_id)["id"])
    gone = image_command("build", archive := tar_of(tmp_path / "root.tar", {"x": ""}))["id"]
    archive.unlink()
    with agentenv.Sandbox(used) as box:
        # A process with other aliases evicts too.
        monkeypatch.setenv("AGENTENV_ALIASES", str(tmp_path / "others.toml"))
        monkeypatch.setenv("AGENTENV_CACHE_LIMIT", "1M")
        assert name_in(other) == "d"
        assert listed() == {used, tagged, by_id, str(archive)}
        box.reset()
        assert box.run("cat /name").output == "a"
    assert listed() == {tagged, by_id, str(archive)}
    assert {image_id, gone} <= {row.id for row in inventory.listings()}
    assert caplog.text.count("over its limit") == 1


def test_a_snapshot_keeps_its_image(push, monkeypatch):
    monkeypatch.setenv("AGENTENV_CACHE_LIMIT", "1M")
    with agentenv.Sandbox(image := push({"name": "a"})) as box:
        snapshot = box.snapshot()
    assert listed() == {image}
    del snapshot, box
    gc.collect()
    eviction.trim()
    assert not listed()


def test_a_cache_that_cannot_shrink_is_not_measured_for_each_mebibyte(monkeypatch):
    monkeypatch.setenv("AGENTENV_CACHE_LIMIT", "1M")
    with Staging() as staging:
        staging.charge(MIB)
        scans, entries = [], eviction.entries
        monkeypatch.setattr(eviction, "entries", lambda: scans.append(1) or entries())
        for _ in range(255):
            staging.charge(MIB)
        with eviction.usage() as cache:
            assert (cache.total, len(scans)) == (256 * MIB, 8)


def test_an_env_plays_more_images_than_fit(push, make_room_for, make_family):
    make_room_for(1)
    tasks = [
        agentenv.Task(name, image=push(files_named(name)), verify=f'test "$ANSWER" = {name}')
        for name in "abcd"
    ]
    env = make_family("Terminal-v0", tasks=tasks)
    for task in tasks * 2:
        env.reset(options={"task": task})
        assert env.step("submit $(cat /name)")[1] == 1
    assert len(listed()) < 5


def test_the_limit_follows_the_disk_and_a_bad_one_is_named(monkeypatch):
    room = shutil.disk_usage(os.environ["TMPDIR"]).free
    assert 0.7 * room < eviction.limit(0) < 0.9 * room
    monkeypatch.setenv("AGENTENV_CACHE_LIMIT", "999999G")
    assert 0.9 * room < eviction.limit(0) < room
    monkeypatch.setenv("AGENTENV_CACHE_LIMIT", "200M")
    assert eviction.limit(0) == 200 * MIB
    monkeypatch.setenv("AGENTENV_CACHE_LIMIT", "plenty")
    with pytest.raises(agentenv.ArgumentError, match=r"AGENTENV_CACHE_LIMIT.*plenty"):
        agentenv.Sandbox()
