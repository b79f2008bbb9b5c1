"""One stage of a build: an image so far, and the steps that are still to be applied to it.

Each commit stores a whole image, so steps are gathered: copies, then commands, then folders.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from agentenv._filetree import FileTree, Node
from agentenv.backends.base import MachineSpec
from agentenv.builder.options import BuildOptions
from agentenv.builder.steps import Copy, Run
from agentenv.errors import ImageError, MachineError, TaskError
from agentenv.images import store
from agentenv.images.archives import read_tar
from agentenv.images.image import Image, Settings
from agentenv.network.proxy import proxy_variables
from agentenv.network.rules import Rules
from agentenv.provisioning.launch_spec import LaunchSpec
from agentenv.provisioning.provisioner import temporary_machine

DISK_MIB = 32 << 10

# A machine has file systems of its own there.
_MOUNTED = re.compile(r"/(dev|proc|sys)(/|$)")


class _StepError(ImageError):
    """It names its line of the Dockerfile already."""


@contextmanager
def blaming(where: object) -> Iterator[None]:
    try:
        yield
    except _StepError:  # A step that was put off has failed.
        raise
    except (ImageError, MachineError, TaskError) as error:
        raise _StepError(f"{where}: {error}") from error


class Stage:
    """The part of a Dockerfile from one FROM to the next, as it is built."""

    def __init__(self, base: Image | None, options: BuildOptions) -> None:
        # The small memory of `minimal` says nothing of what is built on it.
        self.settings = (
            dataclasses.replace(base.settings, mem_size_mib=Settings.mem_size_mib)
            if base
            else Settings()
        )
        self._base = base
        self._options = options
        self._before: list[Copy] = []
        self._runs: list[Run] = []
        self._after: list[Copy] = []

    def copy(self, step: Copy) -> None:
        if self._runs:  # so that a change of these files does not run those commands again
            self.commit()
        self._before.append(step)

    def make_folder(self, step: Copy) -> None:
        (self._after if self._runs else self._before).append(step)

    def run(self, step: Run) -> None:
        if self._after:
            self.commit()
        self._runs.append(step)

    def commit(self) -> Image:
        if self._before or self._runs or not self._base:
            steps = [
                [step.key for step in each] for each in (self._before, self._runs, self._after)
            ]
            key = ("steps", self._base and self._base.digest, steps)
            self._base = store.cached(key, self._apply, refresh=self._options.refresh)
            self._before, self._runs, self._after = [], [], []
        return dataclasses.replace(self._base, settings=self.settings)

    def _apply(self) -> Image:
        tree = read_tar(self._base.source) if self._base else FileTree()
        base = self._base if tree.get("/bin/sh") or tree.get("/bin/bash") else None
        changed = _copy_all(self._before, tree)
        with store.staging_directory() as place:
            if self._runs:
                # With no shell in the base, it must be among the copied files.
                copied = [entry for entry in tree.root.walk() if base and entry[0] in changed]
                tree = self._run_all(base or store.add(tree, Settings()), copied, place / "changes")
            _copy_all(self._after, tree)
            return store.add(tree, Settings())

    def _run_all(self, base: Image, copied: list[tuple[str, Node]], spool: Path) -> FileTree:
        options, network = self._options, Rules(build=self._options.network)
        spec = MachineSpec(
            options.backend,
            dataclasses.replace(base, settings=Settings(workdir="/")),
            vcpus=min(len(os.sched_getaffinity(0)), 8),
            mem_size_mib=options.mem_size_mib,
            max_processes=4096,
            disk_mib=DISK_MIB,
            kernel_image=options.kernel_image,
            jailer=options.jailer,
            building=True,
        )
        tree = read_tar(base.source)
        launch = LaunchSpec(spec, network=network, needs_shell=False)
        with blaming(self._runs[0].where), temporary_machine(launch) as machine:
            client = machine.client
            client.unpack(entry for entry in copied if not _MOUNTED.match(entry[0]))
            with tqdm(self._runs, disable=None, leave=False, unit="step") as bar:
                for step in bar:
                    bar.set_description(step.where)
                    with blaming(step.where):
                        step.apply(client, proxy_variables(network, "build"))
            client.start_shell(startup_files=False)
            client.download(tree, spool, spec.max_changed_bytes)
        tree.remove("/dev/shm")
        return tree


def _copy_all(steps: Sequence[Copy], tree: FileTree) -> set[str]:
    changed: set[str] = set()
    for step in steps:
        with blaming(step.where):
            changed |= step.apply(tree)
    return changed
