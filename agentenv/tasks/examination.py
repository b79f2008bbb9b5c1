"""Gets a machine ready for the verifier: the policy's own, a fork of it, or a new one."""

import os
import posixpath
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agentenv._core import lib
from agentenv._storage import OwnedDirectory
from agentenv.backends.base import Machine
from agentenv.errors import TaskError
from agentenv.images import records
from agentenv.images.tree import FileTree, Node
from agentenv.network.rules import Rules
from agentenv.sandbox.origin import Origin
from agentenv.sandbox.recipe import Recipe
from agentenv.sandbox.supply import Supply
from agentenv.tasks.placing import directories, entries_of, place
from agentenv.tasks.scripts import network_prelude
from agentenv.tasks.start import LOGS
from agentenv.tasks.task import Task

MAX_ARTIFACT_BYTES = 1 << 30


class Examination(NamedTuple):
    machine: Machine
    script: bytes


def read_answer(machine: Machine) -> bytes:
    return machine.channel.require(lib.WIRE_ANSWER, limit=lib.WIRE_MAX_ANSWER).data


class Examiner:
    def __init__(self, task: Task, origin: Origin, network: Rules, apart: Recipe | None) -> None:
        self._task = task
        self._network = network
        self._apart = apart
        user = (apart.origin if apart else origin).spec.image.settings.user
        prelude = network_prelude(network, "verifier") + f"IMAGE_USER={shlex.quote(user)}; " * bool(
            user
        )
        self.script = (prelude + task.verify).encode()
        self.needs_staging = bool(task.tests or apart or LOGS in task.read_only)

    def stage(self, supply: Supply, played: Machine, is_final: bool) -> Examination:
        """The caller discards the examination's machine, if that is not `played`."""
        if self._apart:
            machine = supply.make(self._apart)
        elif is_final:
            machine = played
        else:
            state = played.capture(drop_processes=True)
            machine = supply.make(Recipe(Origin(played.spec, state), self._network))
        try:
            script = self.script
            if self._apart:
                _copy_artifacts(self._task, played, machine)
                script = (
                    os.fsencode(f"ANSWER={shlex.quote(os.fsdecode(read_answer(played)))}; ")
                    + script
                )
            if LOGS in self._task.read_only:  # where Harbor's verifiers write
                place(machine, directories(["logs"], 0o777), lib.WIRE_STAGE)
            place(machine, entries_of(self._task.tests, "tests"), lib.WIRE_STAGE)
        except BaseException:
            if machine is not played:
                supply.discard(machine)
            raise
        return Examination(machine, script)


def _copy_artifacts(task: Task, source: Machine, target: Machine) -> None:
    with OwnedDirectory(Path(tempfile.gettempdir())) as spool:
        tree = FileTree()
        source.channel.require(lib.WIRE_FREEZE)
        try:
            for path in task.artifacts:
                payloads = source.channel.pack(MAX_ARTIFACT_BYTES, os.fsencode(path))
                records.apply(tree, payloads, spool.path / "data")
        finally:
            source.channel.require(lib.WIRE_THAW)
        entries = {name: node for path in task.artifacts for name, node in _harmless(tree, path)}
        if sum(node.size for node in entries.values()) > MAX_ARTIFACT_BYTES:
            raise TaskError(f"The artifacts are larger than {MAX_ARTIFACT_BYTES >> 30} GiB")
        place(target, entries.items())


def _harmless(tree: FileTree, top: str) -> Iterator[tuple[str, Node]]:
    """What lies at a path, but for symlinks that could lead to the verifier's own files."""
    real_path, root = tree.resolve(top)
    if not root or real_path != top:
        return
    for path, node in root.walk(top):
        goes_down = not posixpath.isabs(node.target) and ".." not in node.target.split("/")
        if node.is_file or node.is_directory or (node.is_symlink and goes_down and path != top):
            node.mode &= ~0o6000
            node.uid = node.gid = 0
            yield path, node
