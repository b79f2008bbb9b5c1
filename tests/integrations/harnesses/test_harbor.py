"""Harbor's own command line, on our provider."""

import asyncio
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from harbor.agents.nop import NopAgent
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

import agentenv
from agentenv.integrations.harbor import Provider
from tests.support import AMPLE, write_files
from tests.tasks.steps_task import write_steps_task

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


def play_ourselves(task, agent):
    with agentenv.make("Terminal-v0", tasks=[task], warm_spares=False) as env:
        solution = task.solution if agent == "oracle" else "submit"
        moves = solution("") if callable(solution) else itertools.repeat(solution)
        env.reset()
        _, reward, *_, info = next(step for step in map(env.step, moves) if step[2] or step[3])
    return dict(info["reward_parts"]) or {"reward": reward}


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("oracle", {"plain": 1, "mean": 2.5 / 3, "final": 1}),
        ("nop", {"plain": 0, "mean": 0, "final": 0}),
    ],
)
def test_its_agents_earn_what_they_earn_in_our_envs(tmp_path, monkeypatch, agent, expected):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    tasks, provider = tmp_path / "tasks", "agentenv.integrations.harbor:Provider"
    write_files(tasks / "plain", TASK)
    write_steps_task(tasks / "mean")
    write_steps_task(tasks / "final", 'multi_step_reward_strategy = "final"\n')
    argv = [HARBOR, "run", "-p", tasks, "-a", agent, "--env", provider, "--ek", "backend=namespace"]
    subprocess.run(argv, cwd=tmp_path, check=True)

    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [result["exception_info"] for result in results] == [None] * 3
    theirs = {result["task_name"]: result["verifier_result"]["rewards"] for result in results}
    assert {name: rewards["reward"] for name, rewards in theirs.items()} == expected
    assert theirs == {task.name: play_ourselves(task, agent) for task in agentenv.load_tasks(tasks)}
    assert not any(each.is_symlink() for each in tmp_path.glob("jobs/**/*"))


class Mishap(NopAgent):
    """Its machine dies after its last command."""

    async def run(self, instruction, environment, context):
        (process := environment._box._opened._machine.process).kill()
        assert process.has_exited(AMPLE)


def test_a_dead_machine_is_an_error_with_a_separate_verifier_too(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    separate = {
        "task.toml": 'artifacts = ["/work/out"]\n[verifier]\nenvironment_mode = "separate"',
        "tests/Dockerfile": "FROM agentenv/minimal\nCOPY test.sh /tests/\n",
    }
    write_files(tmp_path / "tasks/shared", TASK)
    write_files(tmp_path / "tasks/separate", TASK | separate)
    argv = [HARBOR, "run", "-p", "tasks", "-a", f"{__name__}:Mishap"]
    subprocess.run(
        [*argv, "--env", "agentenv.integrations.harbor:Provider"], cwd=tmp_path, check=True
    )

    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [result["verifier_result"] for result in results] == [None] * 2
    assert all("MachineError" in each["exception_info"]["exception_traceback"] for each in results)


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
