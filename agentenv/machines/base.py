"""What both backends provide: a launcher makes machines, and a machine's state makes more."""

import abc
import asyncio
import dataclasses
import itertools
import math
import socket
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from agentenv._core import channel, lib
from agentenv._core.channel import Channel, Reply, Request
from agentenv._core.jobs import GuestJob, Launch
from agentenv._core.process import EXIT_TIMEOUT, Process
from agentenv._core.results import error_of, milliseconds
from agentenv._host.network_rules import Rules
from agentenv._host.scheduler import PRIORITY, in_thread, run_guest_job
from agentenv.errors import ArgumentError, SnapshotError, host_errors
from agentenv.images.cache import store
from agentenv.images.cache.folders import Lease, leasing
from agentenv.images.image import Image
from agentenv.machines.capabilities import CAPABILITIES, Capabilities
from agentenv.machines.framebuffer import Framebuffer
from agentenv.machines.guest.api import ServiceError
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.machines.guest.state import GuestState, Service
from agentenv.machines.guest.streams import Streams
from agentenv.machines.network.arrivals import PHASES_BY_ORIGIN
from agentenv.machines.network.proxy import Dial, EgressProxy
from agentenv.machines.parts import Part, SparsePart

IMAGE_FILE = "image"
HOST_DISK_FULL = "the disk that holds agentenv's cache has been full"


@dataclasses.dataclass(frozen=True)
class MachineSpec:
    """A kind of machine, with nothing left open."""

    backend: str
    image: Image
    vcpus: int
    mem_size_mib: int
    max_processes: int
    disk_mib: int | None = None  # None keeps changed files in memory
    kernel_image: Path | None = None
    frame_shape: tuple[int, ...] | None = None
    cpu_affinity: tuple[int, ...] | None = None
    jailer: int = 0  # the user that Firecracker's jailer drops to, if it is used
    recycle: bool = True
    copy_on_write: bool | None = None  # None: only where guests cannot tell
    building: bool = False  # its changes will become an image
    other_images: tuple[Image, ...] = ()  # They are numbered from 1.
    mounts: tuple[tuple[str, int], ...] = ()  # each path, and its image's number
    sidecars: tuple[tuple[str, int], ...] = ()  # each service's name, likewise

    @property
    def images(self) -> tuple[Image, ...]:
        return self.image, *self.other_images

    @property
    def layers(self) -> tuple[str, ...]:
        """Of one image after another."""
        return tuple(digest for image in self.images for digest in image.layers)

    def with_images(self, images: Sequence[Image]) -> "MachineSpec":
        return dataclasses.replace(self, image=images[0], other_images=tuple(images[1:]))

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.backend]

    @property
    def keeps_processes(self) -> bool:
        return self.capabilities.keeps_processes

    @property
    def max_changed_bytes(self) -> int:
        """What its changes can take as records, whose headers count too."""
        return 2 * (self.mem_size_mib + (self.disk_mib or 0)) << 20

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) if self.frame_shape else 0

    def agent_settings(self) -> list[str]:
        return [
            f"vcpus={self.vcpus}",
            f"max_processes={self.max_processes}",
            f"memory_mib={self.mem_size_mib}",
            f"disk_mib={self.disk_mib or 0}",
            f"building={self.building:d}",
            f"framebuffer_bytes={self.frame_bytes}",
        ]


class State:
    """A machine at one moment. It never changes, and depends on no machine.

    It needs the "layers" that its `facts` name, unless `files` has its whole image, as
    `IMAGE_FILE`. The other files and facts are the backend's.
    """

    def __init__(self, files: Mapping[str, BinaryIO], facts: Mapping[str, Any]) -> None:
        self.files = files
        self.facts = facts
        self._parts = {name: SparsePart(file) for name, file in files.items()}
        weakref.finalize(self, _close_all, list(files.values()))

    @property
    def shared_bytes(self) -> int:
        """The memory that it holds besides its files."""
        return 0

    def is_intact(self) -> bool:
        """False once a process that holds a part of it has died."""
        return True

    def standalone(self) -> "State":
        """The same with all of it in its files, as it must be to be stored. This can block."""
        return self

    def parts(self) -> dict[str, list[Part]]:
        """Of its `standalone` files. They last as long as it does. This can block."""
        return {name: [part] for name, part in self._parts.items()}


class Capture(NamedTuple):
    """A machine at one moment, for a save. It shares parts with the machine's earlier captures, and
    lasts until the machine's next snapshot."""

    parts: Mapping[str, Sequence[Part]]  # of each of a state's files
    facts: Mapping[str, Any]
    lost_processes: Sequence[str] = ()  # by name
    owner: object = None  # of the parts' files


def _close_all(files: list[BinaryIO]) -> None:
    for file in files:
        file.close()


class Machine(abc.ABC):
    """A guest: its process, the client that talks to it, and its framebuffer.

    A launcher makes only the object. Its first `execute` starts it, in the same job as those calls.
    """

    shares_memory = False  # Its guest agent can map a file that we send it.
    has_gateway = True  # Unlike an earlier release's saved VM, which has only the proxy's port.

    def __init__(self, spec: MachineSpec, held: MachineSpec) -> None:
        self.spec = spec
        self.held, self.image = held, held.image  # with the images as its launcher has them
        self.process = Process()
        self.client = GuestClient(Channel(), GuestState())
        self.framebuffer: Framebuffer | None = None
        self.proxy: EgressProxy | None = None
        self.stopped_services: tuple[Service, ...] = ()  # those that its snapshot could not carry
        self.launch_seconds = 0.0
        self.has_launched = False
        self.counted_cpu_seconds = 0.0  # of its process, which may have had earlier episodes
        self._launch: Launch | None = None
        self._holds_files = True  # of the host, whose removal can block
        self._idle_capture: tuple[object, Capture] | None = (
            None  # and what it had been asked by then
        )

    @property
    def channel(self) -> Channel:
        return self.client.channel

    @property
    def streams(self) -> Streams:
        return self.client.streams

    def pipeline(self) -> Pipeline:
        """For `execute`. It begins with whatever the machine's start still needs."""
        return Pipeline(self.client.state)

    async def execute(self, pipeline: Pipeline) -> dict[str, Reply]:
        """Make the calls, and return their outputs. It is one job of the C core's, unless they
        carry more than 2 MiB of the host's files."""
        requests, is_last = iter(pipeline), False
        try:
            while not is_last:
                if pipeline.may_block:
                    batch, is_last = await in_thread(_next_batch, requests, may_abandon=True)
                else:
                    batch, is_last = list(requests), True
                await self._run(batch)
        except ServiceError as error:
            (pipeline := self.pipeline()).inspect("log", error.log_script)
            raise error.with_log((await self.execute(pipeline))["log"]) from None
        self.client.state = pipeline.state
        return pipeline.outputs

    async def _run(self, requests: list[Request]) -> None:
        launch, self._launch = self._launch, None
        if not (launch or requests):
            return
        grace_ms = milliseconds(channel.GRACE_SECONDS)
        job = GuestJob(requests, self.channel.fd, launch, PRIORITY.get(), grace_ms)
        try:
            await run_guest_job(job)
        except asyncio.CancelledError:
            self.process.kill()  # Its channel is useless now.
            raise
        finally:
            if launch:
                self.launch_seconds = job.launch_seconds
                self._adopt(job)
        if launch:
            with host_errors("start a machine"):
                self._check_launch(job)
            self.has_launched = True
        for request, reply in zip(requests, job.replies(), strict=False):
            request.on_reply(Reply(*reply))
        if job.error:
            raise error_of(job.error, job.message)

    def open_proxy(self, rules: Rules) -> None:
        """Or give the open one other rules. This blocks."""
        if self.proxy:
            self.proxy.rules = rules
        else:
            phases = ("build",) * len(PHASES_BY_ORIGIN) if self.spec.building else PHASES_BY_ORIGIN
            with host_errors("open the proxy"):
                listener, dial = self._listen()
                self.proxy = EgressProxy(
                    listener, rules, dial, phases if self.has_gateway else phases[:1]
                )
        if not self.has_gateway:
            return
        if obstacle := self.client.open_egress(rules.ways_out()):
            message = f"Only a guest's clients of its proxy can connect. Could not {obstacle}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        elif not self.spec.building:  # The builder mounts that file, to keep it out of the image.
            self.client.use_name_server()

    @property
    def episode_id(self) -> str:
        """Only its proxy needs one."""
        return proxy.episode_id if (proxy := self.proxy) else ""

    @episode_id.setter
    def episode_id(self, value: str) -> None:
        if proxy := self.proxy:
            proxy.episode_id = value

    def _close_proxy(self) -> None:
        proxy, self.proxy = self.proxy, None
        if proxy:
            proxy.close()

    async def read_frame(self) -> bytes:
        """A copy of its pixels, if it has a framebuffer."""
        if not (framebuffer := self.framebuffer):
            return b""
        return await in_thread(lambda: framebuffer.read(self.channel).tobytes())

    async def host_shortage(self) -> str:
        """What the host has failed to give it, if anything."""
        return ""

    def exhaustion(self) -> str:
        """Of one that has died or fallen silent: what its own processes used up, if anything."""
        return ""

    def recycle(self) -> "Machine | None":
        """End all that runs in it, and hand its process to a clean machine, which is to be given
        its start by `assign`. Nothing, if it cannot be recycled. Either way, destroy this one."""
        return None

    async def assign(self, state: State | None) -> None:
        """As in `Launcher.new_machine`."""
        raise NotImplementedError

    @property
    def closes_at_once(self) -> bool:
        return not (self.process.pidfd >= 0 or self._holds_files or self.proxy)

    async def destroy(self) -> None:
        """The C core waits for its exit, which needs neither a thread nor the GIL."""
        self.streams.close()
        if self.process.pidfd >= 0:
            descriptors = self.process.detach(), self.channel.detach()
            await run_guest_job(GuestJob.ending(*descriptors, milliseconds(EXIT_TIMEOUT)))
        if self.closes_at_once:
            self.close()
        else:
            await in_thread(self.close)

    @abc.abstractmethod
    def _adopt(self, job: GuestJob) -> None:
        """Take what a launch has opened, even one that failed."""

    @abc.abstractmethod
    def _check_launch(self, job: GuestJob) -> None: ...

    @abc.abstractmethod
    def _listen(self) -> tuple[socket.socket, Dial]:
        """Where the guest's connections to the proxy arrive, and the way back to its own ports."""

    async def stop_sidecars(self) -> None:  # noqa: B027 (optional)
        """Before `capture_last`, so that they can save what its snapshot would lose."""

    @abc.abstractmethod
    def capture(self, drop_processes: bool) -> State:
        """Take its state, and leave it running. `channel` may be a new one afterwards."""

    async def capture_for_forks(self, drop_processes: bool) -> State:
        """Like `capture`. With `copy_on_write`, it may itself go on as one of the clones."""
        return await in_thread(self.capture, drop_processes)

    async def capture_last(self, drop_processes: bool) -> State:
        """Like `capture`, for a machine that is then discarded. It may be gone already."""
        return await in_thread(self.capture, drop_processes)

    async def capture_for_save(self, steps: int) -> Capture:
        """It leaves the machine running. One that has done nothing since needs no new capture."""
        asked = steps, self.streams.idle_since
        if self._idle_capture and self._idle_capture[0] == asked:
            return self._idle_capture[1]
        self._idle_capture = None
        is_busy = await in_thread(self.client.is_busy)
        with host_errors("take a snapshot"):
            capture = await self._capture_for_save()
        self._idle_capture = None if is_busy else (asked, capture)
        return capture

    @abc.abstractmethod
    async def _capture_for_save(self) -> Capture: ...

    @abc.abstractmethod
    async def pause(self) -> None: ...

    @abc.abstractmethod
    async def resume(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


def _next_batch(requests: Iterator[Request]) -> tuple[list[Request], bool]:
    """Enough to fill one payload, and whether those are the last."""
    batch, size = [], 0
    for request in requests:
        batch.append(request)
        if (size := size + len(request.payload)) >= lib.WIRE_MAX_ACTION:
            return batch, False
    return batch, True


class Launcher(abc.ABC):
    """Does once what all machines of a spec share. Making and closing one can block."""

    def __init__(self, spec: MachineSpec) -> None:
        self.spec = spec
        self.held = spec  # Its images may get other layers: merged, or built anew.
        self.is_cache_full = False  # as it was once this launcher had its image
        self._lease = Lease()
        self._turns = itertools.count()

    def _hold_images(self, most_each: int, most_in_all: int, until: ExitStack) -> None:
        """With so many layers at most."""
        if len(self.spec.images) > most_in_all:
            raise ArgumentError(
                f"A machine of this backend has at most {most_in_all} images, with those of its "
                f"mounts and services, and this needs {len(self.spec.images)}"
            )
        until.callback(store.release, self._lease)
        with leasing(self._lease):
            images = [store.hold(image, self._lease) for image in self.spec.images]
            counts = [min(len(image.layers), most_each) for image in images]
            while sum(counts) > most_in_all:
                counts[counts.index(max(counts))] -= 1
            self.held = self.spec.with_images([*map(store.with_at_most, counts, images)])

    def check_image(self, state: State | None) -> None:
        needed = None if not state or IMAGE_FILE in state.files else state.facts.get("layers")
        if needed and tuple(needed) != self.held.layers:
            raise SnapshotError(
                "The snapshot's image was evicted, and differs now that it is rebuilt"
            )

    def next_cpus(self) -> list[int]:
        """Those of the host that the next machine is pinned to, if any."""
        if not (cpus := self.spec.cpu_affinity):
            return []
        first = next(self._turns) * self.spec.vcpus
        return [cpus[(first + offset) % len(cpus)] for offset in range(self.spec.vcpus)]

    async def prespawn(self) -> None:  # noqa: B027 (optional)
        """Use an idle moment to get ahead with the next launch."""

    @abc.abstractmethod
    async def new_machine(self, state: State | None) -> Machine:
        """A machine that will start in that state, or clean, in which case it may have no shell."""

    @abc.abstractmethod
    def close(self) -> None:
        """Call this only once its machines are closed."""
