"""Harbor's own command line, on our provider."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import write_files

HARBOR = shutil.which(Path(__file__).parents[2] / ".venv/harbor/bin/harbor") or shutil.which(
    "harbor"
)
TASK = {
    "instruction.md": "Write the word to /work/out.",
    "task.toml": """
        version = "1.0"
        [agent]
        user = "1000"
        network_mode = "no-network"
        [verifier]
        env = { EXPECTED = "it's $here" }
        [environment]
        memory_mb = 256
    """,
    "environment/Dockerfile": "FROM agentenv/minimal\nWORKDIR /work\nRUN chmod 777 /work\n",
    "solution/solve.sh": '#!/bin/bash\ncp "/solution/the word" out; id -u >who\n',
    "solution/the word": "it's $here",
    "tests/test.sh": """\
        #!/bin/bash
        ln -s /etc /logs/verifier/link
        test "$(cat out who)" = "${EXPECTED}1000"; echo $((!$?)) >/logs/verifier/reward.txt
    """,
}


@pytest.mark.isolated
@pytest.mark.skipif(not HARBOR, reason="needs Harbor, and so Python 3.12")
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_an_agent_finishes_a_task(tmp_path, monkeypatch, agent, reward):
    monkeypatch.setenv("HARBOR_TELEMETRY", "0")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    task, provider = write_files(tmp_path / "task", TASK), "agentenv.integrations.harbor:Provider"
    argv = [HARBOR, "run", "-p", task, "-a", agent, "--env", provider, "--ek", "backend=namespace"]
    subprocess.run(argv, cwd=tmp_path, check=True)

    (path,) = tmp_path.glob("jobs/*/*/result.json")
    result = json.loads(path.read_text())
    assert (result["exception_info"], result["verifier_result"]["rewards"]) == (
        None,
        {"reward": reward},
    )
    assert not any(each.is_symlink() for each in path.parent.rglob("*"))
