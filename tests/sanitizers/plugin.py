"""Fails a test in which a guest agent's sanitizer spoke. Its words would otherwise go nowhere."""

import pytest

from agentenv._core import helper


@pytest.fixture(autouse=True)
def no_sanitizer_spoke(monkeypatch, tmp_path_factory):
    (log := tmp_path_factory.mktemp("sanitizer") / "log").touch()
    monkeypatch.setattr(helper, "open", lambda *_: log.open("ab"), raising=False)
    yield
    assert log.read_text(errors="replace") == ""
