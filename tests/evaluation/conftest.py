import pytest


@pytest.fixture(autouse=True)
def on_namespace(monkeypatch, nothing_is_left):
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")
