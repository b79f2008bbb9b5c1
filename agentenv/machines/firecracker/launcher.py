"""Restores Firecracker machines. A process loads one snapshot, so each machine gets a new one."""

import asyncio
import itertools
import os
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from agentenv._host.scheduler import in_thread
from agentenv._host.storage import OwnedDirectory, cache_directory
from agentenv.errors import HostError, SnapshotError, host_errors
from agentenv.images.cache.folders import leasing
from agentenv.images.cache.layer import disk_of
from agentenv.machines.base import IMAGE_FILE, Launcher, Machine, MachineSpec, State
from agentenv.machines.firecracker.devices import MAX_DRIVES, Device
from agentenv.machines.firecracker.directories import Jail, LinkCache, VmmDirectory
from agentenv.machines.firecracker.host import find_firecracker, require_kvm, snapshot_requirements
from agentenv.machines.firecracker.machine import FirecrackerMachine
from agentenv.machines.firecracker.templates import Templates
from agentenv.machines.firecracker.vmm import Vmm
from agentenv.machines.usage import process_tree


class FirecrackerLauncher(Launcher):
    """Holds the templates of one spec, and a Firecracker process that was started ahead."""

    def __init__(self, spec: MachineSpec) -> None:
        super().__init__(spec)
        require_kvm()
        self._names = map(str, itertools.count())
        self._standby: list[Vmm] = []
        self._templates: Templates | None = None
        self._disks: dict[tuple[Device, ...], dict[str, Path]] = {}
        self._lock = threading.Lock()
        with host_errors("start the firecracker backend"), ExitStack() as undo:
            self._firecracker = find_firecracker()
            self._requirements = snapshot_requirements(self._firecracker)
            if spec.jailer and os.geteuid():
                raise HostError("Firecracker's jailer needs root")
            # Jails hold device nodes, and hard links into the cache.
            parent = cache_directory("jails") if spec.jailer else Path(tempfile.gettempdir())
            self._home = undo.enter_context(OwnedDirectory(parent))
            self._links = LinkCache(self._home.path / "links")
            self._blank = self._home.path / "blank"  # for drives that have no layer
            self._blank.write_bytes(bytes(512))
            self._hold_images(MAX_DRIVES, MAX_DRIVES, undo)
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
        with self._lock:
            if not self._templates:
                self._templates = Templates(
                    self.held, self._firecracker, self._lease, self.start_vmm
                )
        return self._templates.clean_state()

    def _disks_for(self, state: State) -> dict[str, Path]:
        """The file behind each device that serves a layer, or could."""
        if IMAGE_FILE in state.files:
            return {}
        self.check_image(state)
        devices = tuple(itertools.starmap(Device, state.facts["devices"]))
        if devices not in self._disks:
            with leasing(self._lease):
                disks = zip(devices, map(disk_of, self.held.layers), strict=True)
                self._disks[devices] = {each.name: each.provide(disk) for each, disk in disks}
        return dict.fromkeys(state.facts.get("idle_drives", ()), self._blank) | self._disks[devices]

    async def new_machine(self, state: State | None) -> Machine:
        made: list[Machine] = []
        try:
            await in_thread(lambda: made.append(self._make(state)))
        except asyncio.CancelledError:
            for machine in made:
                machine.close()
            raise
        return made[0]

    def _make(self, state: State | None) -> Machine:
        with host_errors("start a machine"):
            state = state or self.clean_state()
            for what, theirs in state.facts["requires"].items():
                if (ours := self._requirements.get(what)) != theirs:
                    raise SnapshotError(
                        f"The snapshot is from another {what}: {theirs}, not {ours}"
                    )
            if self.spec.jailer and state.facts["shared_window"]:
                raise SnapshotError("The snapshot shares its framebuffer, which no jail can")
            return FirecrackerMachine(self, self._start_pinned_vmm, state, self._disks_for(state))

    def close(self) -> None:
        if self._templates:
            self._templates.close()
        self._templates = None
        while self._standby:
            self._standby.pop().close()
        self._resources.close()
