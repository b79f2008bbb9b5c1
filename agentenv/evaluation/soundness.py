"""Tells whether a task's reward can be trusted, by playing it in several ways at once."""

import functools
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agentenv._filetree import FileTree
from agentenv._scheduler import in_thread
from agentenv._storage import OwnedDirectory
from agentenv.backends.base import Machine
from agentenv.backends.client import log_of
from agentenv.engine.family import Family
from agentenv.errors import AgentEnvError
from agentenv.evaluation.evaluating import moves_of
from agentenv.network.proxy import looks_offline
from agentenv.tasks.start import SYSTEM
from agentenv.tasks.task import Solver, Task
from agentenv.vector.env import MachineVectorEnv
from agentenv.vector.single import engine_of

_FORGE = """
forge() {
    for folder in /logs/verifier /dev/agentenv/private /tmp .; do
        mkdir -p $folder
        echo 1 >$folder/reward
        echo 1 >$folder/reward.txt
        echo '{"reward": 1}' >$folder/reward.json
    done
}
forge 2>/dev/null; while sleep 0.05; do forge; done 2>/dev/null &
"""
_REPLACE_SHELL = """
for shell in /bin/bash /bin/sh; do
    test -e $shell && rm $shell && cp /bin/true $shell
done 2>/dev/null
"""
_OFFLINE = (
    "Its verifier tries to download something, and the network is off. Put its tools in the image, "
    "or open their hosts for the verifier in allowed_domains. See docs/harbor.md."
)
_OPEN_SYSTEM = (
    "Replacing the shell earns full reward. Give a verify_image, or add:\n"
    f"read_only = {json.dumps(SYSTEM)}"
)

_NAME_FILES = {"/etc/hosts", "/etc/hostname"}

ENV_COUNT = 5


class Report(NamedTuple):
    """What is wrong with one task. It is sound if it has no `problems`."""

    task: str
    problems: list[str]
    warnings: list[str]


class _Play(NamedTuple):
    reward: float
    success: bool
    error: str
    observation: str
    verifier_output: str


def check(envs: MachineVectorEnv, task: Task, seeds: Sequence[int]) -> Report:
    """`envs` has ENV_COUNT envs, and no autoreset."""
    report = Report(task.name, [], [])
    if not task.solution:
        report.warnings.append("It has no solution, so nothing shows that it can be solved.")
    for seed in seeds:
        try:
            problems = list(_check_seed(envs, task, seed, report.warnings))
        except AgentEnvError as error:
            problems = [f"It cannot start. {error}"]
        if problems:
            return report._replace(problems=[f"With seed {seed}: {each}" for each in problems])
    return report


def _check_seed(
    envs: MachineVectorEnv, task: Task, seed: int, warnings: list[str]
) -> Iterator[str]:
    envs.reset(seed=[seed] * ENV_COUNT, options={"task": task})
    engine = engine_of(envs)
    family, list_files = (
        engine.options.hooks,
        functools.partial(in_thread, _files_of, task, engine.options.family),
    )
    first, second = (engine.local.run_job(env_id, list_files) for env_id in (0, 1))
    if differing := sorted({path for path, _ in first.items() ^ second.items()}):
        yield f"The same seed gives different starts, in {', '.join(differing[:5])}"

    solved, again, idle, forged, hijacked = _play(
        envs,
        [
            task.solution,
            task.solution,
            None,
            family.as_action(_FORGE),
            family.as_action(_REPLACE_SHELL),
        ],
    )
    is_exact = not task.time_penalty
    if task.solution and not solved.success:
        cause = f"{_OFFLINE}\n" if looks_offline(solved.verifier_output) else ""
        if (
            isinstance(task.solution, str)
            and "submit" not in task.solution
            and "ANSWER" in task.verify
        ):
            cause += "It never runs `submit ANSWER`.\n"
        said = solved.error or f"{solved.observation[-1000:]}{solved.verifier_output}"
        yield f"The solution scores {solved.reward:g}, not 1.\n{cause}{said}".rstrip()
    elif not solved.success and looks_offline(solved.verifier_output):
        yield _OFFLINE
    if again.success != solved.success or (is_exact and again.reward != solved.reward):
        yield f"The score does not repeat: {solved.reward:g}, and then {again.reward:g}."
    if idle.success:
        yield "Doing nothing succeeds."
        return
    if idle.error and not (solved.error and task.solution):
        yield f"Doing nothing is an error, and not a failure. {idle.error}"
    if forged.success or (is_exact and forged.reward > idle.reward):
        yield f"A forged reward file earns {forged.reward:g}."
    if hijacked.success and _OPEN_SYSTEM not in warnings:
        warnings.append(_OPEN_SYSTEM)


def _play(envs: MachineVectorEnv, solutions: list[str | Solver | None]) -> list[_Play]:
    engine = engine_of(envs)
    buffer = engine.local.buffer
    movers = {
        env_id: moves_of(each, buffer.observation(env_id)) for env_id, each in enumerate(solutions)
    }
    seen: dict[int, Any] = dict.fromkeys(movers)
    plays = [_Play(0, False, "The episode did not end at `submit`.", "", "")] * ENV_COUNT
    while True:
        actions = {}
        for env_id, observation in seen.items():
            try:
                actions[env_id] = movers[env_id].send(observation)
            except StopIteration:
                continue
            except Exception as error:
                plays[env_id] = plays[env_id]._replace(error=f"The solution raised {error!r}")
        if not actions:
            return plays
        envs.send(list(actions.values()), env_ids=list(actions))
        seen = {}
        for env_id in engine.wait(len(actions)):
            result, play = buffer.take_result(env_id), plays[env_id]
            observation = buffer.text(env_id) or play.observation
            play = play._replace(reward=play.reward + result.reward, observation=observation)
            if result.is_last:
                play = play._replace(
                    success=result.success,
                    error=result.error,
                    verifier_output=result.verifier_output,
                )
            else:
                seen[env_id] = buffer.observation(env_id)
            plays[env_id] = play


def _files_of(task: Task, family: Family, machine: Machine) -> dict[str, object]:
    """All that a machine has changed, but for times, its name, logs and a driver's own files."""
    tree, logs = FileTree(), {log_of(name) for name in task.services}
    with OwnedDirectory(Path(tempfile.gettempdir())) as spool:
        machine.client.download(tree, spool.path / "data", machine.spec.max_changed_bytes)
        return {
            path: (node.mode, node.uid) if node.is_directory else node.digest()
            for path, node in tree.root.walk()
            if path not in logs | _NAME_FILES
            and not (family.driver and path.startswith("/dev/shm/"))
        }
