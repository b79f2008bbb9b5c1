import pytest

import agentenv
from tests.support import write_files

pytestmark = [pytest.mark.isolated, pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


def test_a_node_gets_from_the_trainer_only_what_the_remote_cache_lacks(
    nodes, make_remote, own_cache, monkeypatch
):
    from agentenv.distributed.node_client import NodeClient

    shared, sent, ask = nodes.folder / "remote", set(), NodeClient.ask

    def recording(client, method, *arguments):
        if method == "receive_layer" and client.node_id == node:
            sent.add(arguments[1])
        return ask(client, method, *arguments)

    node = nodes.add(AGENTENV_REMOTE_CACHE=str(shared))
    try:
        monkeypatch.setenv("AGENTENV_REMOTE_CACHE", str(shared))
        monkeypatch.setattr(NodeClient, "ask", recording)
        files = {"Dockerfile": "FROM agentenv/minimal\nRUN echo built >/mark"}
        image = write_files(nodes.private / "marked", files)
        size = len(nodes.running)
        with make_remote(size, tasks=[agentenv.Task("", image=str(image))]) as envs:
            envs.reset()
            assert envs.step(["cat /mark"] * size)[0] == ("built\n",) * size
            assert node in envs.nodes
    finally:
        nodes.kill(node)
    (built,) = (path.name for path in shared.glob("v1/layers/*"))
    assert (nodes.caches[node] / "images-2/layers" / built).exists()
    assert (len(sent), built in sent) == (1, False)
