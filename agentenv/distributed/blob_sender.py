"""Sends tasks, with their files and images, to nodes when an episode is about to need them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray

from agentenv._host.config import StrPath, VmConfig
from agentenv._host.filetree import FileTree
from agentenv._host.frozen import Frozen
from agentenv._host.lru import LruCache
from agentenv._host.network_rules import Rules
from agentenv._host.scheduler import JobGroup, in_thread
from agentenv._host.single_flight import SingleFlight
from agentenv._host.storage import OwnedDirectory, cache_directory
from agentenv.distributed.image_transfer import ImageSender
from agentenv.distributed.messages import VOLUME_SOURCES, BlobRef, PackedTask
from agentenv.distributed.node_client import NodeClient
from agentenv.engine.options import EnvOptions
from agentenv.engine.request import EpisodeRequest
from agentenv.engine.seeds import task_index
from agentenv.errors import AgentEnvError, TaskError
from agentenv.images.formats.archives import read_host_path, spill, tar_chunks
from agentenv.images.image import Image
from agentenv.sandbox.resolution.machines import image_for
from agentenv.tasks.containers import MAIN
from agentenv.tasks.loading import name_at
from agentenv.tasks.services import containers_of
from agentenv.tasks.task import Task, next_steps, with_conventions

KEPT_EXPLICIT_TASKS = 1024

_KEPT_LISTED_TASKS = 4096
_CHUNK_BYTES = 16 << 20


class Parcel(NamedTuple):
    """A task that is ready to be sent, and its images."""

    task: PackedTask
    images: frozenset[Image] = frozenset()
    listed_at: int | None = None  # its index among the env's tasks
    number: int | None = None  # or else that by which a node knows it again

    @property
    def explicit(self) -> tuple[int, PackedTask] | None:
        """What goes with its start."""
        return None if self.number is None else (self.number, self.task)


class BlobSender:
    """Its coroutines are jobs of the scheduler, and its plain methods block."""

    def __init__(self, options: EnvOptions) -> None:
        self._options = options
        self._spool = OwnedDirectory(cache_directory("parcels"))
        self.close = self._spool.close
        self._archives: dict[str, Path] = {}  # by digest
        self._blobs: dict[Path, BlobRef] = {}
        self._machine: list[BlobRef | Image] = []
        self._images: dict[Hashable, Image] = {}  # by what they were made from
        self._listed: LruCache[int, Parcel] = LruCache(_KEPT_LISTED_TASKS)  # by index
        self._listing: SingleFlight[Parcel] = SingleFlight(keeps_failures=False)
        self._image_senders: dict[NodeClient, ImageSender] = {}
        self._packing: SingleFlight[Any] = SingleFlight()
        self._sending: SingleFlight[None] = SingleFlight(keeps_failures=False)
        # By the task's id, and with the task, so that no other can get that id.
        self._explicit: LruCache[int, tuple[Parcel, Task]] = LruCache(KEPT_EXPLICIT_TASKS)
        self._numbers = itertools.count()

    def pack_machine(self) -> dict[str, Any]:
        """What stands for the env's own image, disk, snapshot and mounts among a node's options."""
        vm = self._options.vm
        paths = {"rootfs": vm.rootfs, "snapshot_path": vm.snapshot_path}
        packed: dict[str, Any] = {
            name: self._pack_path(path) for name, path in paths.items() if isinstance(path, Path)
        }
        self._machine += packed.values()
        if isinstance(vm.snapshot_path, str):  # Each node reads a URL for itself.
            packed["snapshot_path"] = vm.snapshot_path

        def pack_image(own: VmConfig) -> str:
            self._machine.append(
                image := self._find_image(own, self._options.security_policy.network)
            )
            return image.id

        packed = packed or {"image": pack_image(vm)}
        if vm.mounts:
            named = (
                (path, dataclasses.replace(vm, image=name)) for path, name in vm.mounts.items()
            )
            packed["mounts"] = Frozen((path, pack_image(own)) for path, own in named)
        return packed

    def send_machine(self, client: NodeClient) -> None:
        """The node keeps it for as long as the env lasts."""
        for part in self._machine:
            if isinstance(part, Image):
                self.images_on(client).send(part)
            else:
                self._send_blob(client, part)

    def images_on(self, client: NodeClient) -> ImageSender:
        return self._image_senders.setdefault(client, ImageSender(client))

    def forget(self, client: NodeClient) -> None:
        self._image_senders.pop(client, None)

    def _send_blob(self, client: NodeClient, blob: BlobRef) -> None:
        if blob in client.has:
            return
        if client.ask("lacks", blob):
            with self._archives[blob.digest].open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    client.ask("receive", blob, chunk)
            client.ask("unpack", blob)
        client.has.add(blob)

    async def pack(self, request: EpisodeRequest, jobs: JobGroup) -> Parcel:
        """All that the request needs. A listed task that cannot be had carries its error."""
        if task := request.task:
            if not (known := self._explicit.get(id(task))):
                parcel = (await self._pack(lambda: task, jobs))._replace(number=next(self._numbers))
                self._explicit.put(
                    id(task), known := self._explicit.get(id(task)) or (parcel, task)
                )
            return known[0]
        index = task_index(request.seed, len(self._options.tasks))
        pack = functools.partial(self._pack_listed, index, jobs)
        return self._listed.get(index) or await self._listing.run(index, pack, jobs)

    async def _pack_listed(self, index: int, jobs: JobGroup) -> Parcel:
        tasks = self._options.tasks
        try:
            parcel = (await self._pack(lambda: tasks[index], jobs))._replace(listed_at=index)
        except AgentEnvError as error:
            return Parcel(
                PackedTask(Task("", name=name_at(tasks, index)), {}, error), listed_at=index
            )
        self._listed.put(index, parcel)
        return parcel

    async def send(
        self, client: NodeClient, parcel: Parcel, user: Hashable, jobs: JobGroup
    ) -> None:
        """Its images replace the `user`'s last. An explicit task is left to go with its start."""
        if parcel.listed_at is None:
            await self._send_blobs(client, parcel.task, jobs)
        elif parcel.listed_at not in client.has:
            send = functools.partial(self._send_listed, client, parcel, jobs)
            await self._sending.run((client, parcel.listed_at), send, jobs)
        await self.images_on(client).provide(user, parcel.images, jobs)

    async def _send_listed(self, client: NodeClient, parcel: Parcel, jobs: JobGroup) -> None:
        await self._send_blobs(client, parcel.task, jobs)
        await in_thread(client.ask, "add_task", parcel.listed_at, parcel.task, may_abandon=True)
        if not parcel.task.error:
            client.has.add(parcel.listed_at)

    async def _send_blobs(self, client: NodeClient, packed: PackedTask, jobs: JobGroup) -> None:
        blobs = {blob for each in (packed, *packed.next_steps) for blob in _blobs_in(each.fields)}
        for blob in blobs - client.has:
            send = functools.partial(in_thread, self._send_blob, client, blob, may_abandon=True)
            await self._sending.run((client, blob), send, jobs)

    async def _pack(self, load: Callable[[], Task], jobs: JobGroup) -> Parcel:
        task = await in_thread(self._adapt, load, may_abandon=True)
        first, *later = [await self._pack_one(each, jobs) for each in (task, *next_steps(task))]
        packed = first.task._replace(next_steps=tuple(each.task for each in later))
        return Parcel(packed, first.images.union(*(each.images for each in later)))

    async def _pack_one(self, task: Task, jobs: JobGroup) -> Parcel:
        async def once(key: Hashable, pack: Callable[..., Any], *arguments: Any) -> Any:
            job = functools.partial(in_thread, pack, *arguments, may_abandon=True)
            return await self._packing.run(key, job, jobs)

        options = self._options
        network, images = options.security_policy.network_for(task), set()

        async def pack_source(source: Any) -> Any:
            if not isinstance(source, Path):
                return source
            return self._blobs.get(source) or await once(source, self._pack_path, source)

        async def pack_image(source: StrPath) -> str:
            key = (vm := options.vm_for(task, source)).image, network.build
            images.add(
                image := self._images.get(key) or await once(key, self._find_image, vm, network)
            )
            return image.id

        fields: dict[str, Any] = {}
        for name, files in (("files", task.files), ("tests", task.tests)):
            fields[name] = {path: await pack_source(source) for path, source in files.items()}
        for name, source in (("image", task.image), ("verify_image", task.verify_image)):
            if source:
                fields[name] = await pack_image(source)
        containers = {}
        for name, each in containers_of(task).items():
            containers[name] = (
                each if name == MAIN else each._replace(image=await pack_image(each.image))
            )
        fields[VOLUME_SOURCES] = {
            (name, number): await pack_source(volume.source)
            for name, each in containers.items()
            for number, volume in enumerate(each.volumes)
        }
        solution = task.solution if isinstance(task.solution, str) else ""  # Grading may run it.
        services = {k: {**v, "files": {}} if "files" in v else v for k, v in task.services.items()}
        bare = dataclasses.replace(task, files={}, tests={}, solution=solution, services=services)
        bare = with_conventions(bare, containers=Frozen(containers))
        return Parcel(PackedTask(bare, fields), frozenset(images))

    def _adapt(self, load: Callable[[], Task]) -> Task:
        self._options.check_task(original := load())
        task = self._options.family.adapt(original)
        try:
            ray.cloudpickle.dumps(task.reward)
        except Exception as error:
            raise TaskError(
                f"The reward of {task.name!r} cannot be sent to a node: {error}"
            ) from error
        return task

    def _find_image(self, vm: VmConfig, network: Rules) -> Image:
        return self._images.setdefault((vm.image, network.build), image_for(vm, network.build))

    def _pack_path(self, path: Path) -> BlobRef:
        if path not in self._blobs:
            try:
                (tree := FileTree()).put("/content", read_host_path(path))
                archive, digest = spill(tar_chunks(tree), self._spool.path, f"Packing {path.name}")
            except OSError as error:
                raise TaskError(f"Could not read its files: {error}") from error
            self._archives[digest] = archive
            self._blobs[path] = BlobRef(digest)
        return self._blobs[path]


def _blobs_in(value: Any) -> Iterator[BlobRef]:
    if isinstance(value, BlobRef):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _blobs_in(item)
