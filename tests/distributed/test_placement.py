"""An episode runs where its image already is, as far as balance allows."""

import collections
import random

import numpy as np
import pytest

import agentenv
from agentenv.engine.request import EpisodeRequest
from agentenv.images.image import Image, Settings
from agentenv.machines.provisioning.launch_spec import Group
from tests.support import eventually, write_files

pytestmark = [pytest.mark.isolated, pytest.mark.filterwarnings("ignore")]


def make_nodes(*cpus):
    from agentenv.distributed.node_client import NodeClient

    return [NodeClient(None, str(number), count) for number, count in enumerate(cpus)]


def place(placement, nodes, env_id, name, group=None):
    images = frozenset([Image.of(["base", str(name)], Settings())])
    node = placement.choose(nodes, env_id, EpisodeRequest(0, None, group), images, is_ahead=False)
    placement.assign(env_id, node, images)
    return node


@pytest.fixture
def make_placement():
    from agentenv.distributed.placement import Placement

    return Placement


@pytest.mark.parametrize(
    ("cpus", "size", "loads"),
    [
        ([1] * 4, 4, [1] * 4),
        ([1] * 4, 5, [2, 1, 1, 1]),
        ([8] * 9, 900, [100] * 9),
        ([1, 3], 8, [2, 6]),
    ],
)
def test_one_image_fills_all_nodes_evenly(make_placement, cpus, size, loads):
    nodes, placement = make_nodes(*cpus), make_placement(size)
    nodes[0].layers |= {"base", "only"}
    placed = [place(placement, nodes, env_id, "only") for env_id in range(size)]
    assert list(map(placed.count, nodes)) == loads


def test_a_new_node_gets_its_share_though_it_lacks_the_image(make_placement):
    nodes, placement = make_nodes(1, 1, 1), make_placement(12)
    for known in (nodes[:2], nodes):
        placed = [place(placement, known, env_id, "only") for env_id in range(12)]
    assert list(map(placed.count, nodes)) == [4, 4, 4]


@pytest.mark.parametrize("group_size", [1, 4])
def test_each_of_many_images_goes_to_about_one_node(make_placement, group_size):
    nodes, dice = make_nodes(*[1] * 8), random.Random(0)
    placement, homes = make_placement(size := 512 * group_size), {}
    for number in range(10_000):
        first, name = dice.randrange(0, size, group_size), dice.randrange(1000)
        for member in range(group_size):
            group = Group(first, number, member, group_size)
            homes[first + member] = place(placement, nodes, first + member, name, group)
        assert homes[first] is homes[first + group_size - 1]
        assert max(collections.Counter(homes.values()).values()) <= 1.25 * size / 8
    assert sum(len(node.layers) - 1 for node in nodes) < 1.1 * 1000


def test_images_and_spares_go_to_the_node_that_runs_the_episode(make_remote, nodes, monkeypatch):
    from agentenv.distributed.messages import Prefetch, StartEpisode
    from agentenv.distributed.node_client import NodeClient

    def task(number):
        files = {"Dockerfile": "FROM agentenv/minimal\nCOPY mark /", "mark": f"placed {number}"}
        image = write_files(nodes.private / f"placed-{number}", files)
        return agentenv.Task("", name=str(number), image=image, verify="true")

    warmed, started, send = {}, {}, NodeClient.send

    def noting(client, env_id, command, *rest):
        if isinstance(command, Prefetch | StartEpisode) and command.request:
            (warmed if isinstance(command, Prefetch) else started)[command.request.seed] = client
        send(client, env_id, command, *rest)

    def play():
        """Returns each task's nodes. A lone env leaves every node room."""
        envs, places = make_remote(2, tasks=tasks), collections.defaultdict(set)
        name = envs.reset(seed=0, options={"reset_mask": mask})[1]["task"][0]
        for _ in range(8):
            places[name].add(envs.nodes[0])
            eventually(lambda: envs._engine._slots[0].upcoming().seed in warmed)
            envs.send(["cat /mark; submit"], [0])
            assert envs.recv()[0] == (f"placed {name}",)
            envs.send([""], [0])
            name = envs.recv()[4]["task"][0]
        return places

    # An earlier run leaves the images on different nodes.
    tasks, mask = [task(0), task(1)], np.array([True, False])
    (earlier := make_remote(2, tasks=tasks)).reset(options={"task": tasks})
    homes = {task.name: {node} for task, node in zip(tasks, earlier.nodes, strict=True)}
    assert homes["0"] != homes["1"]
    earlier.close()

    monkeypatch.setattr(NodeClient, "send", noting)
    assert play() == homes
    assert sum(warmed.get(seed) is node for seed, node in started.items()) == 8
