"""Forks namespace machines from a helper that has prepared their image."""

import dataclasses
import os
import socket
import threading
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext

from agentenv._core import ffi, lib
from agentenv._core.channel import Channel
from agentenv._core.process import Process
from agentenv._core.results import call, error_buffer
from agentenv._storage import path_of
from agentenv.backends.base import Launcher, Machine, MachineSpec, State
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
    def __init__(self, spec: MachineSpec) -> None:
        super().__init__(spec)
        self._lock = threading.Lock()
        self._has_launched = False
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
            self._helper = self._start_helper()
            undo.callback(lambda: self._helper.close())
            self._resources = undo.pop_all()

    def _start_helper(self) -> Helper:
        settings = self.spec.agent_settings()
        if self.disks:
            settings.append(f"disks={self.disks.path}")
        return Helper(["launcher", *settings], self._tree, self._ids)

    def _blaming_host(self) -> AbstractContextManager[None]:
        return nullcontext() if self._has_launched else host_refusals()

    def launch(self, state: State | None) -> Machine:
        with host_errors("start a machine"), self._blaming_host():
            machine = NamespaceMachine(self)
        try:
            with self._blaming_host():
                machine.channel.handshake()
            self._has_launched = True
            if state:
                restore(machine, state)
            else:
                machine.set_profile(Profile.of(self.spec.image.settings))
        except BaseException:
            machine.close()
            raise
        return machine

    def fork(
        self, cgroup: str, framebuffer: Framebuffer | None, disk: int
    ) -> tuple[Process, Channel]:
        entrances: list[int] = []
        channel, pid = ffi.new("int *"), ffi.new("int *")
        try:
            entrances.extend(self.cgroups.entrances(cgroup))
            contents = lib.WIRE_LAUNCH_CGROUP2 if entrances and self.cgroups.unified else 0
            contents |= lib.WIRE_LAUNCH_WINDOW if framebuffer else 0
            contents |= disk << lib.WIRE_LAUNCH_DISK_SHIFT
            passed = [framebuffer.file.fileno(), *entrances] if framebuffer else entrances
            with self._lock:
                if self._helper.process.has_exited():
                    dead, self._helper = self._helper, self._start_helper()
                    dead.close()
                arguments = (self._helper.channel.fd, contents, passed, len(passed), channel, pid)
                pidfd = call(lib.launch_namespace, *arguments, error_text=error_buffer())
        finally:
            for entrance in entrances:
                os.close(entrance)
        return Process(pid[0], pidfd), Channel(channel[0])

    def close(self) -> None:
        self._resources.close()


class NamespaceMachine(Machine):
    def __init__(self, launcher: NamespaceLauncher) -> None:
        self.spec = launcher.spec
        self._image = launcher.image
        with ExitStack() as undo:
            disk = launcher.disks.take() if launcher.disks else 0
            if launcher.disks:
                undo.callback(launcher.disks.give_back, disk)
            cgroup = launcher.cgroups.take()
            undo.callback(launcher.cgroups.give_back, cgroup)
            if shape := launcher.spec.frame_shape:
                self.framebuffer = Framebuffer(shape, shared=True)
                undo.callback(self.framebuffer.close)
            self.process, self.channel = launcher.fork(cgroup, self.framebuffer, disk)
            undo.callback(self.process.close)
            undo.callback(self.channel.close)
            launcher.pin([self.process.pid])
            self._resources = undo.pop_all()

    def _listen(self) -> tuple[socket.socket, Dial]:
        requests = self._resources.enter_context(self.channel.receive_socket(lib.WIRE_SOCKETS))
        return self.channel.receive_socket(lib.WIRE_LISTEN), GuestPorts(requests).dial

    def capture(self, *, drop_processes: bool) -> State:
        with host_errors("take a snapshot"):
            return capture(self, self._image, drop_processes=drop_processes)

    def pause(self) -> None:
        self.channel.require(lib.WIRE_FREEZE)

    def resume(self) -> None:
        self.channel.require(lib.WIRE_THAW)

    def close(self) -> None:
        self._close_proxy()
        self._resources.close()
