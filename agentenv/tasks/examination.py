"""Gets a machine ready for the verifier: the policy's own, a fork of it, or a new one."""

import itertools
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agentenv._core import lib
from agentenv._filetree import FileTree, Node
from agentenv._storage import OwnedDirectory
from agentenv.backends import records
from agentenv.backends.base import Machine
from agentenv.errors import TaskError
from agentenv.network.rules import Rules
from agentenv.sandbox.origin import Origin
from agentenv.sandbox.recipe import Recipe
from agentenv.sandbox.supply import Supply
from agentenv.tasks.placing import directories, entries_of, place
from agentenv.tasks.scripts import network_prelude
from agentenv.tasks.start import follows_harbor
from agentenv.tasks.task import Task

MAX_ARTIFACT_BYTES = 1 << 30

# Programs read start-up files from the home, and Python imports from the working directory.
_AWAY_FROM_THE_POLICY = (
    "export HOME=$TMPDIR PYTHONSAFEPATH=1 PYTHONPATH=/tests${PYTHONPATH:+:$PYTHONPATH}; "
)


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
        image = (apart.origin if apart else origin).spec.image.settings
        prelude = _AWAY_FROM_THE_POLICY
        if follows_harbor(
            task
        ):  # Its verifiers expect things as the image and the policy left them.
            facts = {"IMAGE_USER": image.user, "IMAGE_WORKDIR": image.workdir or "/"}
            prelude = "".join(f"{name}={shlex.quote(value)}; " for name, value in facts.items())
        self.script = (network_prelude(network, "verifier") + prelude + task.verify).encode()
        self.needs_staging = bool(task.tests or apart or follows_harbor(task))

    def stage(self, supply: Supply, played: Machine, is_final: bool) -> Examination:
        """The caller discards the examination's machine, if that is not `played`."""
        if self._apart:
            machine = supply.make(self._apart)
        elif is_final:
            machine = played
        else:
            state = played.capture(drop_processes=True)
            machine = supply.make(
                Recipe(Origin(played.spec, state), self._network, needs_services=False)
            )
        try:
            script = self.script
            if self._apart:
                _copy_artifacts(self._task, played, machine)
                script = (
                    os.fsencode(f"ANSWER={shlex.quote(os.fsdecode(read_answer(played)))}; ")
                    + script
                )
            if follows_harbor(self._task):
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
        for path in task.artifacts:  # What the policy deleted must not show through.
            if node := entries.get(path):
                target.channel.require(
                    lib.WIRE_UNPACK, records.record(lib.WIRE_RECORD_REMOVE, path, node)
                )
                node.mode |= 0o777 * node.is_directory  # The verifier may be any user.
        place(target, entries.items())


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
            or (node.is_symlink and _stays_inside(node.target, depth))
        ):
            node.mode &= ~0o6000
            node.uid = node.gid = 0
            yield path, node


def _stays_inside(target: str, depth: int) -> bool:
    """It may climb `depth` folders, but only at first: later, `..` could follow another link."""
    names = target.split("/")
    descent = list(itertools.dropwhile("..".__eq__, names))
    return bool(names[0]) and len(names) - len(descent) <= depth and ".." not in descent
