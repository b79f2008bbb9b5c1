import pytest

from tests.distributed.nodes import cluster
from tests.support import AMPLE


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    """Ray's own processes and files outlast a test."""
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")


@pytest.fixture(scope="package")
def nodes():
    with cluster(2) as nodes:
        yield nodes


@pytest.fixture
def make_remote(nodes, closing):
    from agentenv import distributed

    return lambda size, **options: closing(
        distributed.make_vec("Terminal-v0", size, **{"step_timeout": AMPLE} | options)
    )
