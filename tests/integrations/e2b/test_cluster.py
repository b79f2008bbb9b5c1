"""What only a cluster has: nodes that come and go. The other files run on one too, as `heavy`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, Template, TimeoutException

from agentenv.machines.namespace.tree import MAX_LAYERS
from tests.integrations.e2b.servers import actors_on, descriptors_of, tcp_states
from tests.support import eventually, sleepers

pytestmark = [
    pytest.mark.isolated,
    pytest.mark.new_sdk,
    pytest.mark.parametrize("nodes", ["ray"], indirect=True),
]

# Ray tells of a lost node too, in several lines.
ANYTHING = [""]
LISTENING = "0A"


@pytest.fixture
def start(start_server, tmp_path, nodes):
    """With a small `base`, since each node gets that before it is used."""
    (aliases := tmp_path / "aliases.toml").write_text('base = "agentenv/minimal"')
    yield lambda *flags: start_server(*flags, env={"AGENTENV_ALIASES": str(aliases)})
    import ray

    # Otherwise a later test's server would hear of the nodes that this one killed.
    eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 1 + len(nodes.running))


def node_of(sandbox, nodes):
    before = set(sleepers())
    command = sandbox.commands.run("exec sleep 999", background=True)
    (node,) = eventually(
        lambda: [n for n, ray in nodes.running.items() if set(sleepers(ray.pid)) - before]
    )
    command.kill()
    return node


def one_on_each(nodes, template="base"):
    placed = {node_of(each := Sandbox.create(template), nodes): each for _ in nodes.running}
    assert placed.keys() == nodes.running.keys()
    return placed


def created_on(node, nodes):
    """Once the server uses that node."""

    def attempt():
        if node_of(sandbox := Sandbox.create(), nodes) == node:
            return sandbox
        sandbox.kill()
        return None

    return eventually(attempt)


def leftovers(nodes):
    """Of machines and transfers, in the nodes' caches."""
    caches = (nodes.caches[node] for node in nodes.running)
    return {path for cache in caches for path in cache.glob("*/agentenv-tmp-*")}


def test_a_lost_node_costs_only_its_running_sandboxes(start, nodes):
    start().expected = ANYTHING
    Template.build(Template().from_base_image().run_cmd("echo $RANDOM$RANDOM >built"), "app")
    others = one_on_each(nodes, "app")
    assert len({each.files.read("built") for each in others.values()}) == 1
    node, paused = others.popitem()
    paused.files.write("data", data := os.urandom(9 << 20))
    snapshot = paused.create_snapshot().snapshot_id
    paused.pause()
    lost = created_on(node, nodes)
    command = lost.commands.run("sleep 999", background=True, timeout=0)

    nodes.kill(node)
    with pytest.raises(TimeoutException, match="its machine or node died"):
        command.wait()
    assert (lost.is_running(), lost.kill()) == (False, False)
    assert [each.commands.run("echo x").stdout for each in others.values()] == ["x\n"] * 2
    for each in (paused.connect(), Sandbox.create(snapshot), *paused.fork(count=2)):
        assert each.files.read("data", format="bytes") == data
    assert created_on(nodes.add(), nodes).commands.run("echo x").stdout == "x\n"


@pytest.mark.heavy
def test_nodes_open_no_port_and_keep_nothing_of_a_killed_server(start, nodes):
    before, server = leftovers(nodes), start("--allow", "example.invalid")
    for sandbox in one_on_each(nodes).values():
        sandbox.commands.run("sleep 999", background=True)
    for actor in actors_on(nodes):
        states = map(tcp_states(actor).get, descriptors_of(actor))
        assert list(states).count(LISTENING) == 1  # Ray's own
    assert leftovers(nodes) - before
    server.stop(is_killed=True)
    assert not actors_on(nodes)
    assert not leftovers(nodes) - before


@pytest.mark.heavy
def test_no_call_hangs_on_a_node_that_falls_silent(start, nodes):
    start("--max-sandboxes", 3).expected = ANYTHING
    others = one_on_each(nodes)
    node, lost = others.popitem()
    command = lost.commands.run("sleep 999", background=True, timeout=0)
    nodes.cut(node)
    try:
        with ThreadPoolExecutor() as threads:
            calls = [command.wait, lambda: lost.files.write("large", bytes(20 << 20))]
            waiting = [threads.submit(call) for call in calls]
            assert [each.commands.run("echo x").stdout for each in others.values()] == ["x\n"] * 2
            assert all("was not found" in str(each.exception()) for each in waiting)
        assert node_of(Sandbox.create(), nodes) in others
    finally:
        nodes.kill(node), nodes.add()


@pytest.mark.heavy
def test_a_node_whose_actor_died_is_used_again(start, nodes):
    start("--max-sandboxes", 3).expected = ANYTHING
    placed = one_on_each(nodes)
    (node, frozen), (other, idle) = placed.popitem(), placed.popitem()
    frozen.commands.run("echo kept >word; sleep 999 &>/dev/null &")
    frozen.pause()
    Sandbox.create()
    for actor in actors_on(nodes, node, other):
        os.kill(actor, signal.SIGKILL)
    assert eventually(lambda: frozen.connect()).files.read("word") == "kept\n"
    eventually(lambda: not idle.is_running())
    frozen.kill()
    assert created_on(other, nodes).commands.run("echo x").stdout == "x\n"


@pytest.mark.heavy
def test_layers_that_a_node_merged_outlast_it_and_the_server(start, nodes):
    server, steps = start(), Template().from_base_image()
    server.expected = ANYTHING
    for number in range(MAX_LAYERS):
        steps = steps.run_cmd(f"touch {number}")
    Template.build(steps, "deep")
    node = node_of(sandbox := Sandbox.create("deep"), nodes)
    sandbox.files.write("word", "kept")
    sandbox.pause()
    server.stop(is_killed=True)
    nodes.kill(node), nodes.add()
    start().expected = ANYTHING
    names = {entry.name for entry in Sandbox.connect(sandbox.sandbox_id).files.list(".")}
    assert names >= {"word", *map(str, range(MAX_LAYERS))}


@pytest.mark.heavy
def test_a_node_that_cannot_start_machines_leaves_them_to_the_others(start, nodes):
    broken = nodes.add(AGENTENV_HOME="/dev/null/cache")
    try:
        (server := start()).expected = ANYTHING
        assert f"not ready on the node {broken[:12]}" in server.errors()
        assert len({node_of(Sandbox.create(), nodes) for _ in range(6)} - {broken}) == 3
    finally:
        nodes.kill(broken)
