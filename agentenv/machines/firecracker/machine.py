"""One microVM. It moves to a new Firecracker process when it is paused and resumed."""

import itertools
import os
import platform
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from agentenv._core import lib
from agentenv._core.channel import Channel
from agentenv._core.jobs import GuestJob
from agentenv._host.scheduler import in_thread
from agentenv._host.storage import copy_sparse, memory_file, nameless_file, path_of
from agentenv.errors import host_errors
from agentenv.machines.base import HOST_DISK_FULL, IMAGE_FILE, Capture, Launcher, Machine, State
from agentenv.machines.firecracker.devices import Device, guest_paths
from agentenv.machines.firecracker.diff_base import DiffBase, copy_memory
from agentenv.machines.firecracker.vmm import DISK, FRAMEBUFFER, SCRATCH, Vmm
from agentenv.machines.framebuffer import Framebuffer
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.state import GuestState
from agentenv.machines.network.proxy import Dial
from agentenv.machines.parts import DiffPart, SparsePart, keeps_exact_holes, stacked

_HOST_RESERVE = 32 << 20


class FirecrackerMachine(Machine):
    """A microVM, restored from a snapshot. Making one can block."""

    def __init__(
        self,
        launcher: Launcher,
        start_vmm: Callable[[], Vmm],
        state: State,
        disks: Mapping[str, Path],
    ) -> None:
        super().__init__(spec := launcher.spec, launcher.held)
        self._start_vmm, self._disks = start_vmm, disks
        self._awaits_image = state.facts.get("awaits_image", False)
        self.has_gateway = state.facts.get("has_gateway", False)
        self._state = state  # Its process maps this one, so holding it keeps the file from reuse.
        self._base: DiffBase | None = None  # once that process has taken a snapshot
        self._diffs: list[DiffPart] = []  # that saves have taken since, from the oldest
        self._running = ExitStack()
        if not self._awaits_image:
            self.client.state = GuestState.from_facts(state.facts)
        if spec.frame_shape:
            self.framebuffer = Framebuffer(spec.frame_shape, shared=state.facts["shared_window"])
        try:
            self._prepare_restore(renew=True)
        except BaseException:
            self.close()
            raise

    def _prepare_restore(self, renew: bool) -> None:
        files = self._state.files
        with ExitStack() as undo:
            self._vmm = undo.enter_context(closing(self._start_vmm()))
            self.process = self._vmm.process
            own = {DISK: path_of(files[IMAGE_FILE])} if IMAGE_FILE in files else {}
            for name, disk in (own or self._disks).items():
                self._vmm.directory.provide(name, disk)
            if SCRATCH in files:
                self._scratch = undo.enter_context(self._vmm.directory.new_disk(SCRATCH))
                copy_sparse(files[SCRATCH], self._scratch)
            if self.framebuffer and self.framebuffer.shared:
                self._vmm.directory.provide(FRAMEBUFFER, path_of(self.framebuffer.file))
            vmstate, memory = path_of(files["vmstate"]), path_of(files["memory"])
            self._launch = self._vmm.restore_from(vmstate, memory, renew=renew)
            self._can_diff = self._vmm.firecracker.takes_diffs_of(self.spec.mem_size_mib)
            undo.callback(self._drop_base)
            undo.callback(lambda: self.channel.close())
            self._running = undo.pop_all()

    def pipeline(self) -> Pipeline:
        pipeline = super().pipeline()
        if self._awaits_image:
            devices = list(itertools.starmap(Device, self._state.facts["devices"]))
            has_scratch = SCRATCH in self._state.files
            pipeline.attach_image(guest_paths(devices, self.held.images, has_scratch=has_scratch))
            pipeline.mount_images(self.spec.mounts)
            pipeline.set_profile(Profile.of(self.spec.image.settings))
        self._awaits_image = False
        return pipeline

    def _adopt(self, job: GuestJob) -> None:
        self.client.channel = Channel(job.machine[2])
        if self._state.facts.get("has_streams"):
            self.streams.lead_to(self._vmm.stream_dialer())

    def _check_launch(self, job: GuestJob) -> None:
        self._vmm.check_restore(job)

    def _drop_base(self) -> None:
        base, self._base, self._diffs = self._base, None, []
        if base:
            base.close()

    def _open_memory(self, undo: ExitStack, *, on_disk: bool) -> BinaryIO:
        """A file for the next snapshot's memory. For a diff, it holds the last one's."""
        last = self._base.file if self._base else self._state.files["memory"]
        if self._can_diff and not on_disk:
            memory = undo.enter_context((self._base and self._base.reuse()) or copy_memory(last))
        else:
            memory = undo.enter_context((nameless_file if on_disk else memory_file)("memory"))
            if not self._can_diff:
                return memory
            copy_sparse(last, memory)
        if self._base:  # Even if the snapshot fails, that file may no longer be what was hashed.
            self._base.part = SparsePart(self._base.file)
        for diff in self._diffs:
            diff.write_to(memory)
        return memory

    def _snapshot(self, *, on_disk: bool, only_diff: bool = False) -> State:
        """This leaves the VM paused. After a failure it runs on."""
        self.channel.settle()
        self._idle_capture = None
        with host_errors("take a snapshot"), ExitStack() as undo:
            new_file = nameless_file if on_disk else memory_file
            files = {"vmstate": undo.enter_context(new_file("vmstate"))}
            if only_diff:
                files["memory"] = undo.enter_context(memory_file("memory"))
            else:
                files["memory"] = self._open_memory(undo, on_disk=on_disk)
            if image := self._state.files.get(IMAGE_FILE):
                files[IMAGE_FILE] = undo.enter_context(path_of(image).open("rb"))

            self.channel.close()  # A snapshot resets vsock, in the original too.
            try:
                self._vmm.pause_and_snapshot(
                    path_of(files["vmstate"]), path_of(files["memory"]), diff=self._can_diff
                )
                if SCRATCH in self._state.files:
                    files[SCRATCH] = undo.enter_context(nameless_file(SCRATCH))
                    copy_sparse(self._scratch, files[SCRATCH])
                facts = {
                    **self.client.state._asdict(),
                    "awaits_image": False,
                    "host_kernel": platform.release(),
                }
                state = State(files, {**self._state.facts, **facts})
                if not only_diff:
                    self._drop_base()
                if self._can_diff and not on_disk:
                    self._base = DiffBase(files["memory"])
            except BaseException:
                self._can_diff = False  # Firecracker may have forgotten which pages changed.
                self._drop_base()
                self._carry_on()
                raise
            undo.pop_all()
        return state

    def _carry_on(self) -> None:
        self._vmm.resume()
        self.client.channel = self._vmm.connect_guest(renew=False)

    async def host_shortage(self) -> str:
        """The host's OOM killer would have ended all of it."""
        if SCRATCH not in self._state.files:
            return ""
        space = os.fstatvfs(self._scratch.fileno())
        return HOST_DISK_FULL if space.f_bavail * space.f_frsize < _HOST_RESERVE else ""

    def _listen(self) -> tuple[socket.socket, Dial]:
        port = lib.WIRE_EGRESS_PORT if self.has_gateway else lib.WIRE_PROXY_PORT
        return self._vmm.listen(port), self._vmm.dial

    def capture(self, drop_processes: bool) -> State:
        with self.streams.suspended():
            state = self._snapshot(on_disk=False)
            with host_errors("resume after a snapshot"):
                self._carry_on()
        return state

    async def _capture_for_save(self) -> Capture:
        return await in_thread(self._capture_diff)

    def _capture_diff(self) -> Capture:
        """Its memory is that of its last snapshot, and the pages that have changed since."""
        # A jail's files reach us through the cache's disk, which may not keep their holes exact.
        if not (self._can_diff and keeps_exact_holes()) or self.spec.jailer:
            state = self.capture(False)
            return Capture(state.parts(), state.facts, owner=state)
        try:
            with self.streams.suspended():
                state = self._snapshot(on_disk=True, only_diff=True)
                self._carry_on()
            with state.files["memory"] as diff:
                self._diffs = stacked(self._diffs, DiffPart(diff))
        except BaseException:
            self._can_diff = False  # No later diff would have those pages.
            raise
        base = self._state.parts()
        memory = [self._base.part] if self._base else base["memory"]
        parts = state.parts() | {"memory": [*memory, *self._diffs]}
        if IMAGE_FILE in base:
            parts[IMAGE_FILE] = base[IMAGE_FILE]
        return Capture(parts, state.facts, owner=state)

    async def pause(self) -> None:
        await in_thread(self._move_to_disk)

    def _move_to_disk(self) -> None:
        """That also avoids a plain resume, which hangs 1.16.1's vsock."""
        self.streams.suspend()
        try:
            self._state = self._snapshot(on_disk=True)  # The old process never runs again.
        except BaseException:
            self.streams.resume()
            raise
        self._running.close()
        os.posix_fadvise(self._state.files["memory"].fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    async def resume(self) -> None:
        with host_errors("resume a machine"):
            await in_thread(self._prepare_restore, False)
        try:
            await self.execute(self.pipeline())
        except Exception:
            await in_thread(self._running.close)
            raise
        self.streams.resume()
        if proxy := self.proxy:  # It listens in the old process's directory.
            await in_thread(self._close_proxy)
            await in_thread(self.open_proxy, proxy.rules)
            self.episode_id = proxy.episode_id

    def close(self) -> None:
        self.streams.close()
        self._close_proxy()
        self._running.close()
        if self.framebuffer:
            self.framebuffer.close()
        self.framebuffer = self._idle_capture = None
        del self._state
