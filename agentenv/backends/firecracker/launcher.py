"""Restores Firecracker machines. A process loads one snapshot, so each machine gets a new one."""

import asyncio
import itertools
import os
import tempfile
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from agentenv._scheduler import in_thread
from agentenv._storage import OwnedDirectory, build_once, cache_directory
from agentenv.backends.base import Launcher, Machine, MachineSpec, State
from agentenv.backends.firecracker import template
from agentenv.backends.firecracker.directories import Jail, LinkCache, VmmDirectory
from agentenv.backends.firecracker.host import (
    find_firecracker,
    find_kernel,
    require_kvm,
    snapshot_requirements,
)
from agentenv.backends.firecracker.machine import FirecrackerMachine
from agentenv.backends.firecracker.vmm import Vmm
from agentenv.backends.profile import Profile
from agentenv.backends.usage import process_tree
from agentenv.errors import HostError, SnapshotError, host_errors
from agentenv.images import store


class FirecrackerLauncher(Launcher):
    """Holds the template of one spec, and a Firecracker process that was started ahead."""

    def __init__(self, spec: MachineSpec) -> None:
        super().__init__(spec)
        require_kvm()
        self._names = map(str, itertools.count())
        self._standby: list[Vmm] = []
        self._template: State | None = None
        self._template_lock = threading.Lock()
        with host_errors("start the firecracker backend"), ExitStack() as undo:
            self._firecracker = find_firecracker()
            self._requirements = snapshot_requirements(self._firecracker)
            if spec.jailer and os.geteuid():
                raise HostError("Firecracker's jailer needs root")
            # Jails hold device nodes, and hard links into the cache.
            parent = cache_directory("jails") if spec.jailer else Path(tempfile.gettempdir())
            self._home = undo.enter_context(OwnedDirectory(parent))
            self._links = LinkCache(self._home.path / "links")
            store.hold(spec.image, undo)
            self._resources = undo.pop_all()

    def start_vmm(self, *, no_huge_pages: bool = False) -> Vmm:
        """A Firecracker process that has loaded nothing yet. Huge pages make a boot quicker."""
        place = self._firecracker, self._home, next(self._names)
        jailer = self.spec.jailer
        directory = Jail(*place, jailer, self._links) if jailer else VmmDirectory(*place)
        return Vmm(directory, no_huge_pages=no_huge_pages)

    def _vmm_for_restore(self) -> Vmm:
        with suppress(IndexError):
            if not (vmm := self._standby.pop()).process.has_exited():
                return vmm
            vmm.close()
        # One huge page of Firecracker's own would double an idle machine's memory.
        return self.start_vmm(no_huge_pages=True)

    def _start_pinned_vmm(self) -> Vmm:
        vmm = self._vmm_for_restore()
        try:
            for pid in process_tree(vmm.process.pid) if (cpus := self.next_cpus()) else ():
                os.sched_setaffinity(pid, cpus)
        except BaseException:
            vmm.close()
            raise
        return vmm

    async def prespawn(self) -> None:
        # A host that cannot start one says so at the next launch.
        with suppress(OSError, HostError):
            if not self._standby:
                await in_thread(lambda: self._standby.append(self._vmm_for_restore()))

    def clean_state(self) -> State:
        with self._template_lock:
            self._template = self._template or self._open_template()
            return self._template

    def _open_template(self) -> State:
        kernel = find_kernel(self.spec.kernel_image)
        shared_framebuffer = template.shares_framebuffer(self.spec, self._firecracker)

        def build(target: Path) -> None:
            with closing(self.start_vmm()) as vmm:
                template.build_template(target, vmm, self.spec, kernel)

        key = template.template_key(self.spec, self._firecracker, kernel)
        folder = build_once(self.spec.image.derived(f"template-{key}"), build)
        paths = {"image": self.spec.image.disk()} | {path.name: path for path in folder.iterdir()}
        with ExitStack() as undo:
            files = {name: undo.enter_context(path.open("rb")) for name, path in paths.items()}
            undo.pop_all()
        facts = {"requires": self._requirements, "shared_window": shared_framebuffer}
        return State(files, {**facts, "profile": Profile.of(self.spec.image.settings)})

    async def allot(self, state: State | None, runs_scripts: bool) -> Machine:
        made: list[Machine] = []
        try:
            await in_thread(lambda: made.append(self._allot(state)))
        except asyncio.CancelledError:
            for machine in made:
                machine.close()
            raise
        return made[0]

    def _allot(self, state: State | None) -> Machine:
        with host_errors("start a machine"):
            state = state or self.clean_state()
            for what, theirs in state.facts["requires"].items():
                if (ours := self._requirements.get(what)) != theirs:
                    raise SnapshotError(
                        f"The snapshot is from another {what}: {theirs}, not {ours}"
                    )
            if self.spec.jailer and state.facts["shared_window"]:
                raise SnapshotError("The snapshot shares its framebuffer, which no jail can")
            return FirecrackerMachine(self.spec, self._start_pinned_vmm, state)

    def close(self) -> None:
        self._template = None
        while self._standby:
            self._standby.pop().close()
        self._resources.close()
