"""The cache's limit, and the commands that manage it."""

import gc
import json
import os
import random
import shutil
import socket

import pytest

import agentenv
from agentenv.cli import main
from agentenv.images import eviction, inventory, oci
from agentenv.images.cache import folder
from tests.images.layers import assert_is_sound, assert_is_the_layouts_image, tar_of
from tests.support import AMPLE, eventually, write_files

MIB = 1 << 20
SIZE = 8 * MIB

pytestmark = pytest.mark.usefixtures("own_cache")


def name_in(image):
    with agentenv.Sandbox(image) as box:
        return box.run("cat /name").output


def files_named(name):
    return {"name": name, "data": random.Random(name).randbytes(SIZE)}


def listed():
    return {row.source for row in inventory.listings()}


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


def test_list_shows_shared_and_own_sizes_and_remove_frees_the_own(push, image_command, capsys):
    big, small = push(files_named("a")), push({"name": "b"})
    image_command("pull", big, small)
    image_command("build", big, "--tag", "mine")
    before = image_command("list")
    rows = {row["source"]: row for row in before["images"]}
    assert [rows[image]["own"] // MIB for image in (big, small)] == [SIZE // MIB, 0]
    assert rows[big]["shared"] == rows[small]["shared"] == rows[big]["size"] - rows[big]["own"]

    with agentenv.Sandbox(big):
        assert main(["image", "remove", "mine"]) == 1
        assert "is in use" in capsys.readouterr().err
    before = image_command("list")
    assert image_command("remove", "mine") == {"removed": [rows[big]["id"]]}
    after = image_command("list")
    assert (listed(), after["aliases"]) == ({small}, {})
    assert SIZE < before["usage"] - after["usage"] < SIZE + MIB
    assert main(["image", "remove", big]) == 1
    assert "holds no image" in capsys.readouterr().err


def test_pull_takes_tasks_and_goes_on_after_a_failure(push, tmp_path, capsys):
    played, verifier, named = (push({"name": name}) for name in "abc")
    task = 'instruction = ""\nverify = "true"\nimage = "{}"\n'
    files = {
        "good/task.toml": task.format(played) + f'verify_image = "{verifier}"',
        "lost/task.toml": task.format(f"{played}-lost"),
        "typo/task.toml": "instruction =",
    }
    assert (
        main(["image", "pull", str(write_files(tmp_path / "tasks", files)), named, "--json"]) == 1
    )
    result = json.loads(capsys.readouterr().out)
    assert listed() == result["images"].keys() == {played, verifier, named}
    assert result["failed"].keys() == {f"{played}-lost", "typo"}


def test_pruning_spares_what_is_tagged_or_in_use(layout, image_command):
    tagged = image_command("build", layout, "--tag", "mine")["id"]
    with agentenv.Sandbox("minimal") as box:
        assert image_command("prune", "--all") == {"removed": 0}
        assert box.run("ls /opt").exit_code == 0
    assert image_command("prune") == {"removed": 0}
    assert image_command("prune", "--all") == {"removed": 1}
    assert [image["id"] for image in image_command("list")["images"]] == [tagged]
    shutil.rmtree(layout)
    assert_is_the_layouts_image("mine")


@pytest.mark.parametrize("warm_spares", [True, False])
def test_the_next_episodes_image_arrives_while_this_one_plays(push, make_family, warm_spares):
    tasks = [agentenv.Task(name, image=push({"name": name})) for name in "abcdefgh"]
    env = make_family("Terminal-v0", tasks=tasks, warm_spares=warm_spares)
    first = env.reset(seed=0)[0]
    env.step("true")
    eventually(lambda: len(listed() - {"minimal"}) == 2)
    ready, second = listed(), env.reset()[0]
    assert {task.image for task in tasks if task.instruction in (first, second)} <= ready
    assert first != second


def test_an_env_whose_image_is_ready_does_not_wait_for_others(push, make_family, closing):
    """More pulls hang than can run at once."""
    silent = closing(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    hanging = [agentenv.Task("", image=f"127.0.0.1:{silent}/a:{tag}") for tag in range(6)]
    name_in(image := push({"name": "ready"}))
    envs = make_family("Terminal-v0", 7)
    for env_id, task in enumerate([*hanging, agentenv.Task("", image=image)]):
        envs.async_reset([env_id], options={"task": task})
    assert envs.recv(1, timeout=AMPLE)[4]["env_id"].tolist() == [6]
    envs.send(["cat /name"], [6])
    assert envs.recv(1, timeout=AMPLE)[0] == ("ready",)
    envs.close()
    eventually(lambda: not os.listdir(folder("locks")))  # The pulls are given up.


def test_a_second_cache_is_only_read_and_needs_no_registry(
    layout, image_command, own_cache, monkeypatch, tmp_path
):
    image_id = image_command("build", layout)["id"]
    assert_is_the_layouts_image(layout)  # Its layers are now trees.

    def stamps():
        return {path: path.lstat().st_mtime_ns for path in own_cache.rglob("*")}

    before = stamps()
    monkeypatch.setenv("AGENTENV_SHARED_CACHE", str(own_cache))
    monkeypatch.setenv("AGENTENV_HOME", str(home := tmp_path / "node"))
    monkeypatch.setattr(oci, "from_package", None)
    assert image_command("build", layout)["id"] == image_id
    assert_is_the_layouts_image(image_id)
    assert stamps() == before
    assert_is_sound(home)
