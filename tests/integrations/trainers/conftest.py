import pytest


@pytest.fixture(autouse=True)
def on_namespace(monkeypatch, nothing_is_left):
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")


@pytest.fixture
def hub_connections(on_namespace):
    """The hub's client keeps its connections open."""
    from huggingface_hub import close_session

    yield
    close_session()
