"""Saves on a cluster whose nodes see neither the trainer's folders nor each other's."""

import dataclasses

import pytest

import agentenv
from tests.engine.saving.test_going_on import NUMBER, listed
from tests.support import AMPLE, write_files

pytestmark = [pytest.mark.isolated, pytest.mark.filterwarnings("ignore")]


def test_episodes_move_between_one_host_and_ray(make_remote, nodes, closing):
    dockerfile = "FROM agentenv/minimal\nRUN echo built >/built\n"
    image = write_files(nodes.private / "saved-image", {"Dockerfile": dockerfile}) / "Dockerfile"
    given, url = dataclasses.replace(NUMBER, name="given", image=image), nodes.private / "moved"
    options = {"tasks": [NUMBER], "step_timeout": AMPLE}
    local = closing(agentenv.make_vec("Terminal-v0", 3, **options))
    local.reset(seed=0, options={"task": [None, given, None]})
    local.step(["x=a", "x=$(</built)", "submit"])
    local.save(url, state=["abc"] * 3)

    remote = make_remote(3, **options)
    remote.reset()
    remote.send(["sleep 999"], [0])
    assert listed(remote.load(url, tasks=[given])) == listed(local.load(url, tasks=[given]))
    assert len(set(remote.nodes)) == 2
    assert remote.sandbox(1).episode_id == local.sandbox(1).episode_id
    actions = ["x+=1; echo $x"] * 3
    assert listed(remote.step(actions)) == listed(local.step(actions))
    remote.sandbox(0).write("note", "from Ray")
    remote.save(url)

    local.load(url, tasks=[given])
    assert local.step(["echo $x; cat note", "echo $x", "true"])[0] == (
        "a1\nfrom Ray",
        "built1\n",
        "",
    )
    assert (
        local.step(["submit $(<number) 0", "submit $(<number) 1", "true"])[1][:2].tolist()
        == [0.5] * 2
    )


def test_a_lost_nodes_episodes_go_on_from_the_last_save_elsewhere(make_remote, nodes):
    doomed, url = nodes.add(), nodes.private / "lost"
    envs = make_remote(6, tasks=[NUMBER])
    envs.reset(seed=0)
    assert len(set(envs.nodes)) == 3
    lost = [env_id for env_id, node in enumerate(envs.nodes) if node == doomed]
    numbers = envs.step(["cat number; x=saved"] * 6)[0]
    envs.save(url)
    nodes.kill(doomed)
    with pytest.warns(RuntimeWarning, match="could not be saved.* was lost"):
        envs.save(url)

    info = envs.step(["x=later"] * 6)[4]
    assert (info["failure_reason"] == "machine_fault").nonzero()[0].tolist() == lost
    shown, info = envs.load(url, lost)
    assert listed((shown, info["steps"])) == [[numbers[i] for i in lost], [1, 1]]
    assert doomed not in envs.nodes
    shown = envs.step(["echo $x"] * 6)[0]
    assert list(shown) == ["saved\n" if i in lost else "later\n" for i in range(6)]
    rewards = envs.step([f"submit {numbers[i].strip()} {i}" for i in range(6)])[1]
    assert rewards.tolist() == [0.625 if i in lost else 0.5 for i in range(6)]


@pytest.mark.heavy
def test_a_member_that_lags_gets_its_groups_start(make_remote, nodes):
    options = {"tasks": [NUMBER], "group_size": 2, "autoreset_mode": "SameStep"}
    envs, url = make_remote(2, **options), nodes.private / "group"
    envs.reset()
    envs.step(["submit", "true"])
    number = envs.step(["cat number", "true"])[0][0]
    envs.save(url)
    envs.close()
    (later := make_remote(2, **options)).load(url)
    later.step(["true", "submit"])
    assert later.step(["cat number"] * 2)[0] == (number, number)
