"""Harbor's own command line, on our provider."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

from agentenv.integrations.harbor import Provider
from tests.support import write_files

HARBOR = Path(sys.executable).with_name("harbor")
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


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_an_agent_finishes_a_task(tmp_path, monkeypatch, agent, reward):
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


@pytest.mark.anyio
async def test_commands_run_side_by_side(tmp_path):
    provider = Provider(
        environment_dir=write_files(tmp_path, TASK) / "environment",
        environment_name="task",
        session_id="session",
        trial_paths=TrialPaths(trial_dir=tmp_path / "trial"),
        task_env_config=EnvironmentConfig(),
    )
    await provider.start(False)
    try:
        await provider.exec("mkfifo pipe")
        heard, said = await asyncio.gather(
            provider.exec("cat pipe >&2"), provider.exec("echo $A >pipe; kill $$", env={"A": "a"})
        )
        assert (heard.stdout, heard.return_code, said.return_code) == ("a\n", 0, 143)
        assert (await provider.exec("true", cwd="/nope")).return_code == 1
    finally:
        await provider.stop(True)
