"""Runs a task's verifier: on the policy's own machine, on a fork of it, or on a new one."""

import os
import shlex
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from agentenv._core.channel import Reply
from agentenv._filetree import FileTree, Node, stays_inside
from agentenv._scheduler import in_thread
from agentenv._storage import OwnedDirectory
from agentenv.backends.base import Machine
from agentenv.backends.client import GuestClient
from agentenv.errors import TaskError
from agentenv.provisioning.launch_spec import LaunchSpec
from agentenv.provisioning.provisioner import Provisioner
from agentenv.tasks.scripts import network_prelude
from agentenv.tasks.task import HarborTask, Task
from agentenv.tasks.uploads import upload

MAX_ARTIFACT_BYTES = 1 << 30

# Programs read start-up files from the home, and Python imports from the working directory.
_AWAY_FROM_THE_POLICY = (
    "export HOME=$TMPDIR PYTHONSAFEPATH=1 PYTHONPATH=/tests${PYTHONPATH:+:$PYTHONPATH}; "
)


async def read_answer(machine: Machine) -> bytes:
    (pipeline := machine.pipeline()).read_answer("answer")
    return (await machine.execute(pipeline))["answer"].data


class Verifier:
    """A task's `verify` script. `played` is its episodes' spec, and `separate` its own, if any."""

    def __init__(self, task: Task, played: LaunchSpec, separate: LaunchSpec | None) -> None:
        self._task, self._network, self._separate = task, played.network, separate
        self._last_forks: weakref.WeakKeyDictionary[Machine, Machine] = weakref.WeakKeyDictionary()
        prelude = _AWAY_FROM_THE_POLICY
        if isinstance(task, HarborTask):
            image = (separate or played).machine.image.settings
            facts = {"IMAGE_USER": image.user, "IMAGE_WORKDIR": image.workdir or "/"}
            prelude = "".join(f"{name}={shlex.quote(value)}; " for name, value in facts.items())
        self._script = (
            network_prelude(played.network, "verifier") + prelude + task.verify
        ).encode()

    async def run(
        self, provisioner: Provisioner, played: Machine, seed: int, *, is_final: bool
    ) -> Reply:
        """Unless it `is_final`, the episode goes on, so the policy's machine stays untouched."""
        machine, script, task = played, self._script, self._task
        if self._separate:
            machine, _ = await provisioner.provision(self._separate)
        elif not is_final:
            machine = await self._fork(provisioner, played)
        try:
            if self._separate:
                await in_thread(_copy_artifacts, task, played.client, machine.client)
                answer = shlex.quote(os.fsdecode(await read_answer(played)))
                script = os.fsencode(f"ANSWER={answer}; ") + script
            pipeline = machine.pipeline()
            if isinstance(task, HarborTask):
                pipeline.make_directories(["logs"], 0o777, for_verifier=True)
            upload(pipeline, task.tests, "tests", for_verifier=True)
            pipeline.verify("verdict", script, seed, task.verify_timeout)
            return (await machine.execute(pipeline))["verdict"]
        finally:
            if machine is not played:
                provisioner.discard(machine)

    async def _fork(self, provisioner: Provisioner, played: Machine) -> Machine:
        """A VM's snapshot costs only the pages that changed, once its last fork is gone."""
        if last := self._last_forks.pop(played, None):
            await provisioner.wait_until_gone(last)
        state = await in_thread(played.capture, True)
        spec = LaunchSpec(played.spec, state, self._network, needs_services=False)
        fork, _ = await provisioner.provision(spec)
        if played.spec.backend == "firecracker":
            self._last_forks[played] = fork
        return fork


def _copy_artifacts(task: Task, source: GuestClient, target: GuestClient) -> None:
    with OwnedDirectory(Path(tempfile.gettempdir())) as spool:
        tree = FileTree()
        source.freeze()
        try:
            for path in task.artifacts:
                source.download(tree, spool.path / "data", MAX_ARTIFACT_BYTES, path)
        finally:
            source.thaw()
        entries = {name: node for path in task.artifacts for name, node in _harmless(tree, path)}
        if sum(node.size for node in entries.values()) > MAX_ARTIFACT_BYTES:
            raise TaskError(f"The artifacts are larger than {MAX_ARTIFACT_BYTES >> 30} GiB")
        for path in task.artifacts:  # What the policy deleted must not show through.
            if node := entries.get(path):
                target.remove(path)
                node.mode |= 0o777 if node.is_directory else 0  # The verifier may be any user.
        target.upload(entries.items())


def _harmless(tree: FileTree, top: str) -> Iterator[tuple[str, Node]]:
    """What lies at a path, but for symlinks that could lead to the verifier's own files."""
    real_path, root = tree.resolve(top)
    if not root or real_path != top:
        return
    for path, node in root.walk(top):
        depth = path.count("/") - top.count("/") - 1
        if (
            node.is_file
            or node.is_directory
            or (node.is_symlink and stays_inside(node.target, depth))
        ):
            node.mode &= ~0o6000
            node.uid = node.gid = 0
            yield path, node
