"""Forks namespace machines from a helper that has prepared their image."""

import asyncio
import dataclasses
import socket
from contextlib import ExitStack, closing, nullcontext

from agentenv._core import lib
from agentenv._core.channel import Channel
from agentenv._core.jobs import GuestJob, NamespaceLaunch
from agentenv._core.process import Process
from agentenv._core.results import error_of
from agentenv._scheduler import in_thread
from agentenv._storage import path_of
from agentenv.backends.base import Launcher, Machine, MachineSpec, State
from agentenv.backends.client import Pipeline
from agentenv.backends.framebuffer import Framebuffer
from agentenv.backends.namespace.cgroups import Cgroups
from agentenv.backends.namespace.diagnosis import host_refusals
from agentenv.backends.namespace.disks import Disks, uses_folder
from agentenv.backends.namespace.helper import Helper
from agentenv.backends.namespace.ids import choose_id_map
from agentenv.backends.namespace.ports import GuestPorts
from agentenv.backends.namespace.state import capture, restore
from agentenv.backends.namespace.tree import unpacked
from agentenv.backends.profile import Profile
from agentenv.errors import host_errors
from agentenv.images import store
from agentenv.network.proxy import Dial


class NamespaceLauncher(Launcher):
    """Holds the unpacked image, the cgroups and the helper of one spec."""

    def __init__(self, spec: MachineSpec) -> None:
        super().__init__(spec)
        self.has_launched = False  # From then on, a failure is not the host's refusal.
        self._replacing = asyncio.Lock()
        with host_errors("start the namespace backend"), ExitStack() as undo:
            self.image = undo.enter_context(spec.image.source.open("rb"))
            store.hold(spec.image, undo)
            self._ids = choose_id_map()
            self.disks = (
                undo.enter_context(closing(Disks(self._ids))) if uses_folder(spec) else None
            )
            self.cgroups = Cgroups(spec)
            undo.callback(self.cgroups.close)
            image = dataclasses.replace(spec.image, source=path_of(self.image))
            self._tree = undo.enter_context(unpacked(image, self._ids))
            self._helpers = undo.enter_context(ExitStack())
            self._helper = self._start_helper()
            self._resources = undo.pop_all()

    def _start_helper(self) -> Helper:
        settings = self.spec.agent_settings()
        if self.disks:
            settings.append(f"disks={self.disks.path}")
        helper = Helper(["launcher", *settings], self._tree, self._ids)
        return self._helpers.enter_context(closing(helper))

    async def allot(self, state: State | None) -> Machine:
        with host_errors("start a machine"):
            if self._helper.process.has_exited():
                await self._replace_helper()
            return NamespaceMachine(self, self._helper, state)

    async def _replace_helper(self) -> None:
        def replace() -> None:
            if (dead := self._helper).process.has_exited():
                self._helper = self._start_helper()
                dead.process.close()  # Its channel stays, as queued launches hold that number.

        async with self._replacing:
            await in_thread(replace)

    def close(self) -> None:
        self._resources.close()


class NamespaceMachine(Machine):
    """A process tree in namespaces and a cgroup of its own, on the host's kernel."""

    shares_memory = True

    def __init__(self, launcher: NamespaceLauncher, helper: Helper, state: State | None) -> None:
        super().__init__(launcher.spec)
        self._launcher, self._state, self._holds_files = launcher, state, bool(launcher.disks)
        with ExitStack() as undo:
            disk = launcher.disks.take() if launcher.disks else 0
            if launcher.disks:
                undo.callback(launcher.disks.give_back, disk)
            cgroup = launcher.cgroups.take()
            undo.callback(launcher.cgroups.give_back, cgroup)
            if shape := launcher.spec.frame_shape:
                self.framebuffer = Framebuffer(shape, shared=True)
                undo.callback(self.framebuffer.close)
            self._launch = NamespaceLaunch(
                launcher=helper.channel.fd,
                framebuffer=self.framebuffer.file.fileno() if self.framebuffer else -1,
                disk=disk,
                has_cgroup2=launcher.cgroups.unified,
                cgroups=launcher.cgroups.folders_of(cgroup),
                cpus=launcher.next_cpus(),
            )
            self._resources = undo.pop_all()

    def pipeline(self) -> Pipeline:
        pipeline = super().pipeline()
        if self._launch and self._state:
            self.stopped_services = restore(pipeline, self._state)
        elif self._launch:
            pipeline.set_profile(Profile.of(self.spec.image.settings))
        self._state = None
        return pipeline

    def _adopt(self, pid: int, pidfd: int, channel_fd: int) -> None:
        self.process, self.client.channel = Process(pid, pidfd), Channel(channel_fd)
        self._resources.callback(self.process.close)
        self._resources.callback(self.channel.close)

    def _check_launch(self, job: GuestJob) -> None:
        with nullcontext() if self._launcher.has_launched else host_refusals():
            if not job.has_launched:
                raise error_of(job.error, job.message)
        self._launcher.has_launched = True

    def _listen(self) -> tuple[socket.socket, Dial]:
        requests = self._resources.enter_context(self.channel.receive_socket(lib.WIRE_SOCKETS))
        return self.channel.receive_socket(lib.WIRE_LISTEN), GuestPorts(requests).dial

    def capture(self, drop_processes: bool) -> State:
        with host_errors("take a snapshot"):
            return capture(self, self._launcher.image, drop_processes=drop_processes)

    async def pause(self) -> None:
        await in_thread(self.client.freeze)

    async def resume(self) -> None:
        await in_thread(self.client.thaw)

    def close(self) -> None:
        self._close_proxy()
        self._resources.close()
