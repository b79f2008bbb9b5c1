"""The official SDK against a real server. `make test-e2b` runs these with 2.20 and the newest."""

import gc

import pytest

from tests.distributed.nodes import cluster
from tests.integrations.e2b.servers import Server

ALIASES = '"small" = "agentenv/minimal"\n"small.invalid/app:1" = "agentenv/minimal"\n'


@pytest.fixture(scope="session")
def aliases(tmp_path_factory):
    (path := tmp_path_factory.mktemp("aliases") / "aliases.toml").write_text(ALIASES)
    return {"AGENTENV_ALIASES": str(path)}


@pytest.fixture(autouse=True)
def nothing_is_left():
    """In place of the usual check, which would see the shared server's warm machines and the SDK's
    idle connections. Each server is checked when it stops."""


@pytest.fixture(autouse=True, scope="module")
def collected():
    """Or a later test's check would see the snapshots of these close."""
    yield
    gc.collect()


@pytest.fixture(scope="session", params=["host", pytest.param("ray", marks=pytest.mark.heavy)])
def nodes(request):
    """Each test runs on one host, and again on three nodes of Ray."""
    if request.param == "host":
        yield None
    else:
        with cluster(3) as nodes:
            yield nodes


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, aliases, nodes):
    with Server(tmp_path_factory.mktemp("state"), env=aliases, nodes=nodes) as server:
        yield server


def point_at(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def server(shared_server, monkeypatch):
    yield point_at(shared_server, monkeypatch)
    for sandbox_id in shared_server.sandbox_ids():
        shared_server.ask("DELETE", f"/sandboxes/{sandbox_id}")


@pytest.fixture
def start_server(tmp_path, aliases, closing, monkeypatch, nodes):
    """A test's servers have one folder. The SDK is pointed at the last."""

    def start(*flags, env=(), **options):
        server = Server(tmp_path / "state", *flags, env=aliases | dict(env), nodes=nodes, **options)
        return point_at(closing(server), monkeypatch)

    return start


@pytest.fixture
def sandbox(server):
    from e2b import Sandbox

    return Sandbox.create()
