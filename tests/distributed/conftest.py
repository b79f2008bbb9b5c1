import pytest

from tests.distributed.nodes import cluster


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    """Ray's own processes and files outlast a test."""
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")


@pytest.fixture(scope="module")
def nodes():
    with cluster(2) as nodes:
        yield nodes
