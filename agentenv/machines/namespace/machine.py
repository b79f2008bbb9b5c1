"""One episode's machine on the namespace backend."""

import os
import socket
from contextlib import ExitStack, nullcontext, suppress
from typing import Protocol

from agentenv._core import lib
from agentenv._core.channel import Channel
from agentenv._core.jobs import GuestJob, end_episode
from agentenv._core.process import Process
from agentenv._core.results import error_of
from agentenv._host.scheduler import in_thread
from agentenv._host.userns.diagnosis import host_refusals
from agentenv.errors import host_errors
from agentenv.machines.base import HOST_DISK_FULL, Capture, Machine, MachineSpec, State
from agentenv.machines.framebuffer import Framebuffer
from agentenv.machines.guest.handles import run_unobserved
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.state import GuestState, Service
from agentenv.machines.namespace.cgroups import Cgroup, MemoryEvents
from agentenv.machines.namespace.layers import SharedLayer
from agentenv.machines.namespace.ports import GuestPorts, PassingDialer
from agentenv.machines.namespace.state import (
    Captured,
    LayeredState,
    Sharing,
    capture,
    layers_of,
    restore,
)
from agentenv.machines.namespace.supervisor import Supervisor
from agentenv.machines.network.proxy import Dial
from agentenv.machines.provisioning.leftovers import restart_of_jobs

# The guest agent takes turns with them, and among so many its answers can be late.
_MANY_PROCESSES = 128


class _Launcher(Protocol):
    spec: MachineSpec
    held: MachineSpec
    has_launched: bool

    def check_image(self, state: State | None) -> None: ...
    async def new_supervisor(self) -> Supervisor: ...
    async def keep_layer(self, scratch: int, size: int) -> SharedLayer: ...


class NamespaceMachine(Machine):
    """A process tree in namespaces and a cgroup of its own, on the host's kernel."""

    shares_memory = True

    def __init__(self, launcher: _Launcher, supervisor: Supervisor) -> None:
        super().__init__(launcher.spec, launcher.held)
        self._launcher, self._supervisor = launcher, supervisor
        self._owns_supervisor, self._holds_files = True, supervisor.has_disk
        self.process = supervisor.process
        self._may_seal, self._exhaustion = self.spec.copy_on_write is not False, ""
        self._events_before = MemoryEvents()  # Its cgroup has served others.
        self._state: State | None = None  # until its restore has been planned
        self._layers: tuple[SharedLayer, ...] = ()
        self._last_services: tuple[Service, ...] | None = None  # before we stopped them
        self._for_launch, self._for_proxy = ExitStack(), ExitStack()

    async def assign(self, state: State | None) -> None:
        """Choose how it will start."""
        self._launcher.check_image(state)
        if shape := self.spec.frame_shape:
            self.framebuffer = Framebuffer(shape, shared=True)
        await self._plan_launch(state)

    async def _plan_launch(self, state: State | None) -> None:
        self._state, self._layers, mounts = state, layers_of(state), []
        if layers := self._layers:
            mounts = await in_thread(lambda: [layer.mount(self._for_launch) for layer in layers])
        self._events_before = self._supervisor.begin_memory_events()
        framebuffer = self.framebuffer.file.fileno() if self.framebuffer else -1
        flags = lib.WIRE_LAUNCH_MAY_SEAL if self._may_seal else 0
        self._launch = self._supervisor.launch(flags, framebuffer, mounts)

    def pipeline(self) -> Pipeline:
        pipeline = super().pipeline()
        if self._launch and self._state:
            self.stopped_services = restore(pipeline, self._state, self.spec)
        elif self._launch:
            pipeline.mount_images(self.spec.mounts)
            pipeline.set_profile(Profile.of(self.spec.image.settings))
        self._state = None
        return pipeline

    def _adopt(self, job: GuestJob) -> None:
        pid, pidfd, channel = job.machine
        self.client.channel, supervisor = Channel(channel), self._supervisor
        self.streams.lead_to(PassingDialer(job.streams))
        if job.supervisor >= 0:
            self.process = supervisor.process = Process(pid, pidfd)
            supervisor.channel = Channel(job.supervisor)
        self._for_launch.close()

    def _check_launch(self, job: GuestJob) -> None:
        with nullcontext() if self._launcher.has_launched else host_refusals():
            if not job.has_launched:
                raise error_of(job.error, job.message)
        self._launcher.has_launched = True

    def _listen(self) -> tuple[socket.socket, Dial]:
        requests = self._for_proxy.enter_context(self.channel.receive_socket(lib.WIRE_SOCKETS))
        return self.channel.receive_socket(lib.WIRE_LISTEN), GuestPorts(requests).dial

    def _close_proxy(self) -> None:
        super()._close_proxy()
        self._for_proxy.close()

    @property
    def cgroup(self) -> Cgroup | None:
        return self._supervisor.cgroup

    def _memory_events(self) -> MemoryEvents:
        return self._supervisor.memory_events().since(self._events_before)

    async def host_shortage(self) -> str:
        if (events := self._memory_events()).kills and not events.limit_hits:
            return "the host ran out of memory, and killed a process of the machine"
        if not self._supervisor.has_disk:
            return ""
        (pipeline := self.pipeline()).ask_about_disk("disk")
        return HOST_DISK_FULL if (await self.execute(pipeline))["disk"].status else ""

    def exhaustion(self) -> str:
        if (events := self._memory_events()).kills and events.limit_hits:
            self._exhaustion = "its memory"
        elif not self.process.has_exited() and self._supervisor.process_count() > _MANY_PROCESSES:
            self._exhaustion = "its CPU time"
        return self._exhaustion

    def recycle(self) -> Machine | None:
        supervisor = self._supervisor
        if not self.spec.recycle or supervisor.has_layer:
            return None
        self.streams.close()
        if self.channel.fd < 0 or not end_episode(supervisor.channel.fd, self.channel.detach()):
            return None
        if self.client.state.has_shell:
            supervisor.note_shell(self.client.state.profile)
        self._owns_supervisor, self._holds_files, self.process = False, False, Process()
        return NamespaceMachine(self._launcher, supervisor)

    def _saved_services(self) -> tuple[Service, ...]:
        """Those that run. Sidecars that can have first written their memory to their files."""
        services = self.client.running_services()
        for each in self.client.state.layout.sidecars:
            if words := each.storage.save:
                run_unobserved(
                    each.command(words)._replace(timeout=each.probe_timeout), self.streams
                )
        return services

    async def stop_sidecars(self) -> None:
        def stop() -> None:
            self._last_services = self._saved_services()
            for service in reversed(self._last_services):
                if not service.script:
                    self.client.stop(service.name)

        if self._last_services is None and self.client.state.layout.sidecars:
            await in_thread(stop)

    def _capture(self, drop_processes: bool, sharing: Sharing) -> Captured:
        services = self._last_services or self._saved_services()
        return capture(self, self._layers, services, drop_processes, sharing)

    def capture(self, drop_processes: bool) -> State:
        with host_errors("take a snapshot"):
            return self._capture(drop_processes, Sharing.NONE).state

    async def _capture_for_save(self) -> Capture:
        def take() -> LayeredState:
            services = self._saved_services()
            return capture(self, self._layers, services, True, Sharing.NONE, for_save=True).state

        state = await in_thread(take)
        facts = dict(state.facts)
        with suppress(ValueError):
            if state.lost_processes and (jobs := await restart_of_jobs(self)):
                facts["services"] += (jobs,)
        return Capture(await in_thread(state.parts), facts, state.lost_processes, state)

    async def _capture_sharing(self, drop_processes: bool, sharing: Sharing) -> tuple[State, bool]:
        """Also whether its files have become a layer. Then its episode must never run again."""
        if not self._may_seal or len(self._layers) == lib.WIRE_MAX_LAYERS:
            sharing = Sharing.NONE

        def capture_here() -> Captured:
            captured = self._capture(drop_processes, sharing)
            if captured.scratch is not None:  # Here, as a cancellation would lose the result.
                self._for_launch.callback(os.close, captured.scratch)
            return captured

        with host_errors("take a snapshot"):
            state, scratch, size = await in_thread(capture_here)
            if scratch is None:
                return state, False
            self._supervisor.has_layer = self._holds_files = True
            try:
                state.layers += (layer := await self._launcher.keep_layer(scratch, size),)
                if folder := self._supervisor.hand_over_disk():
                    layer.own(folder)
            except Exception:
                await in_thread(self.client.thaw)
                raise
            finally:
                self._for_launch.close()
        return state, True

    async def capture_last(self, drop_processes: bool) -> State:
        await self.stop_sidecars()
        sharing = Sharing.ALL if self.spec.copy_on_write else Sharing.UNNOTICED
        state, is_sealed = await self._capture_sharing(drop_processes, sharing)
        if is_sealed:
            await self.destroy()
        return state

    async def capture_for_forks(self, drop_processes: bool) -> State:
        sharing = Sharing.ALL_IF_ALONE if self.spec.copy_on_write else Sharing.NONE
        state, is_sealed = await self._capture_sharing(drop_processes, sharing)
        if is_sealed:
            with self.streams.suspended():
                await self._restart_from(state)
        return state

    async def _restart_from(self, state: State) -> None:
        """Go on as one more clone, in a cgroup that the layer is not charged to."""
        self.channel.close()
        await in_thread(self._supervisor.close)
        with host_errors("start a machine"):
            self._supervisor = await self._launcher.new_supervisor()
        self._holds_files, self.counted_cpu_seconds = self._supervisor.has_disk, 0
        self.client.state = GuestState()
        await self._plan_launch(state)
        pipeline = self.pipeline()
        pipeline.start_services(self.stopped_services, are_required=False)
        self.stopped_services = ()
        await self.execute(pipeline)
        if proxy := self.proxy:  # It listens in the old network namespace.
            await in_thread(self._close_proxy)
            await in_thread(self.open_proxy, proxy.rules)
            self.episode_id = proxy.episode_id

    async def pause(self) -> None:
        await in_thread(self.client.freeze)

    async def resume(self) -> None:
        await in_thread(self.client.thaw)

    def close(self) -> None:
        self.streams.close()
        self._close_proxy()
        self.channel.close()
        if self._owns_supervisor:
            self._supervisor.close()
        self._for_launch.close()
        if framebuffer := self.framebuffer:
            self.framebuffer = None
            framebuffer.close()
        self._state, self._layers, self._idle_capture = None, (), None
