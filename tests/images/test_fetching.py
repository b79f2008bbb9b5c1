"""Images arrive ahead, hold up no other env, and can come from a second cache."""

import os
import socket

import pytest

import agentenv
from agentenv.images import oci
from agentenv.images.cache.folders import folder
from tests.images.layers import assert_is_sound, assert_is_the_layouts_image, listed, name_in
from tests.support import AMPLE, eventually

pytestmark = pytest.mark.usefixtures("own_cache")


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


def test_evaluate_fetches_the_next_tasks_image_too(push):
    tasks = [agentenv.Task("", name=n, image=push({"name": n}), verify="true") for n in "ab"]

    def policy(_):
        eventually(lambda: {task.image for task in tasks} <= listed())
        return "submit"

    assert agentenv.evaluate(policy, tasks=tasks, seeds=[0])["success_rate"] == 1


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
