"""Harbor's own E2B provider, on our server."""

import json
import os
import subprocess

import pytest

from tests.integrations.e2b.servers import Server
from tests.integrations.harnesses.test_harbor import HARBOR, TASK
from tests.support import write_files


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_an_agent_finishes_a_task(tmp_path, monkeypatch, agent, reward):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    dockerfile = TASK["environment/Dockerfile"].replace("minimal", "e2b")  # Harbor needs gzip.
    task = write_files(tmp_path / "task", TASK | {"environment/Dockerfile": dockerfile})
    argv = [HARBOR, "run", "-p", task, "-a", agent, "--env", "e2b"]
    with Server(tmp_path / "state") as server:
        subprocess.run(argv, cwd=tmp_path, env=os.environ | server.variables, check=True)
        assert server.sandbox_ids() == []

    (path,) = tmp_path.glob("jobs/*/*/result.json")
    result = json.loads(path.read_text())
    assert result["exception_info"] is None
    assert result["verifier_result"]["rewards"] == {"reward": reward}
