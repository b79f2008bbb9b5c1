"""These tests run in `.venv/harnesses`, under tools/loopback-only: see `make test-harnesses`."""

import os
import tempfile

import pytest

# Harnesses read these when they are imported.
_HOME = tempfile.TemporaryDirectory()
os.environ |= {
    "MSWEA_GLOBAL_CONFIG_DIR": _HOME.name,
    "MSWEA_SILENT_STARTUP": "1",
    "XDG_DATA_HOME": _HOME.name,
    "INSPECT_DISPLAY": "none",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HARBOR_TELEMETRY": "0",
}


def pytest_unconfigure():
    _HOME.cleanup()


@pytest.fixture(autouse=True)
def on_namespace(monkeypatch, nothing_is_left):
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def task_file(tmp_path):
    """It pays for a mended word, with the patch of work.py."""
    (path := tmp_path / "mend.toml").write_text("""
        instruction = "Mend the word, and write the patch."
        files = { word = "teh" }
        verify = 'test "$(cat word) $(wc -c <patch)" = "the 1000000"'
    """)
    return path


@pytest.fixture
def penalised_task(tmp_path):
    (path := tmp_path / "penalised.toml").write_text("""
        instruction = "Make the file out."
        verify = "test -e out"
        step_penalty = 0.25
    """)
    return path
