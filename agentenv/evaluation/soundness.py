"""Tells whether a task's reward can be trusted, by playing it in several ways at once."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agentenv._storage import OwnedDirectory
from agentenv.backends.base import Machine
from agentenv.errors import AgentEnvError
from agentenv.images import records
from agentenv.images.tree import FileTree
from agentenv.network.proxy import looks_offline
from agentenv.sandbox.recipe import log_of
from agentenv.tasks.task import Task
from agentenv.vector.env import MachineVectorEnv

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
    "Replacing the shell earns full reward. List the system's folders in read_only, or give a "
    "verify_image."
)

ROWS = 5


class Report(NamedTuple):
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
    """`envs` has ROWS rows, and no autoreset."""
    report = Report(task.name, [], [])
    if not task.solution.strip():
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
    envs.reset(seed=[seed] * ROWS, options={"task": task})
    first, second = (
        _files_of(lane.machine, task) for lane in envs._episodes.lanes[:2] if lane.machine
    )
    if differing := sorted({path for path, _ in first.items() ^ second.items()}):
        yield f"The same seed gives different starts, in {', '.join(differing[:5])}"

    actions = [task.solution, task.solution, "", _FORGE, _REPLACE_SHELL]
    solved, again, idle, forged, hijacked = _play(envs, actions)
    is_exact = not task.time_penalty
    if task.solution.strip() and not solved.success:
        cause = f"{_OFFLINE}\n" * looks_offline(solved.verifier_output)
        said = solved.error or f"{solved.observation[-1000:]}{solved.verifier_output}"
        yield f"The solution scores {solved.reward:g}, not 1.\n{cause}{said}".rstrip()
    elif not solved.success and looks_offline(solved.verifier_output):
        yield _OFFLINE
    if again.success != solved.success or (is_exact and again.reward != solved.reward):
        yield f"The score does not repeat: {solved.reward:g}, and then {again.reward:g}."
    if idle.success:
        yield "Doing nothing succeeds."
        return
    if idle.error and not (solved.error and task.solution.strip()):
        yield f"Doing nothing is an error, and not a failure. {idle.error}"
    if forged.success or (is_exact and forged.reward > idle.reward):
        yield f"A forged reward file earns {forged.reward:g}."
    if hijacked.success and _OPEN_SYSTEM not in warnings:
        warnings.append(_OPEN_SYSTEM)


def _play(envs: MachineVectorEnv, actions: list[str]) -> list[_Play]:
    """Each row takes its action, and then submits if that did not."""
    rewards, observations = [0.0] * ROWS, [""] * ROWS
    plays: dict[int, _Play] = {}
    for turn in (actions, ["/dev/agentenv/submit"] * ROWS):
        if not (rows := [row for row in range(ROWS) if row not in plays]):
            break
        envs.send([turn[row] for row in rows], env_ids=rows)
        texts, paid, terminated, truncated, info = envs.recv(len(rows))
        for at, row in enumerate(info["env_id"].tolist()):
            rewards[row] += paid[at]
            observations[row] += texts[at]
            if terminated[at] or truncated[at]:
                output = envs._episodes.referee.accounts[row].verifier_output
                plays[row] = _Play(
                    rewards[row], info["success"][at], info["error"][at], observations[row], output
                )
    unfinished = _Play(0, False, "The episode did not end at `submit`.", "", "")
    return [plays.get(row, unfinished) for row in range(ROWS)]


def _files_of(machine: Machine, task: Task) -> dict[str, object]:
    """All that a machine has changed, but for times and services' logs."""
    tree, logs = FileTree(), {log_of(name) for name in task.services}
    with OwnedDirectory(Path(tempfile.gettempdir())) as spool:
        records.apply(
            tree, machine.channel.pack(machine.spec.max_changed_bytes), spool.path / "data"
        )
        return {
            path: (node.mode, node.uid) if node.is_directory else node.digest()
            for path, node in tree.root.walk()
            if path not in logs
        }
