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
from agentenv.distributed.node_client import NodeClient, NodeLostError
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

_CHUNK_BYTES = 16 << 20


class _Packed(NamedTuple):
    task: PackedTask
    images: frozenset[Image] = frozenset()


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
        self._listed: dict[int, frozenset[Image]] = {}  # by the task's index
        self._image_senders: dict[NodeClient, ImageSender] = {}
        self._packing: SingleFlight[Any] = SingleFlight()
        self._sending: SingleFlight[None] = SingleFlight(keeps_failures=False)
        # By the task's id, and with the task, so that no other can get that id.
        self._explicit: LruCache[int, tuple[int, _Packed, Task]] = LruCache(KEPT_EXPLICIT_TASKS)
        self._numbers = itertools.count()

    def pack_machine(self) -> dict[str, Any]:
        """What stands for the env's own image, disk, snapshot and mounts among a node's options."""
        vm = self._options.vm
        paths = {"rootfs": vm.rootfs, "snapshot_path": vm.snapshot_path}
        packed: dict[str, Any] = {
            name: self._pack_path(path) for name, path in paths.items() if path
        }
        self._machine += packed.values()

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

    async def send_task(
        self, client: NodeClient, request: EpisodeRequest, user: Hashable, jobs: JobGroup
    ) -> tuple[int, PackedTask] | None:
        """Bring the node all that the request needs, with images that replace the `user`'s last.
        An explicit task is returned, to go along."""
        if task := request.task:
            if not (known := self._explicit.get(id(task))):
                packed = await self._pack(lambda: task, jobs)
                known = self._explicit.get(id(task)) or (next(self._numbers), packed, task)
                self._explicit.put(id(task), known)
            await self._send_blobs(client, known[1].task, jobs)
            explicit, images = (known[0], known[1].task), known[1].images
        else:
            if (index := task_index(request.seed, len(self._options.tasks))) not in client.has:
                await self._sending.run(
                    (client, index), lambda: self._send_listed(client, index, jobs), jobs
                )
            explicit, images = None, self._listed.get(index, frozenset())
        await self.images_on(client).provide(user, images, jobs)
        return explicit

    async def _send_listed(self, client: NodeClient, index: int, jobs: JobGroup) -> None:
        tasks = self._options.tasks
        try:
            packed, self._listed[index] = await self._pack(lambda: tasks[index], jobs)
            await self._send_blobs(client, packed, jobs)
        except NodeLostError:
            raise
        except AgentEnvError as error:
            packed = PackedTask(Task("", name=name_at(tasks, index)), {}, error)
        await in_thread(client.ask, "add_task", index, packed, may_abandon=True)
        if not packed.error:
            client.has.add(index)

    async def _send_blobs(self, client: NodeClient, packed: PackedTask, jobs: JobGroup) -> None:
        blobs = {blob for each in (packed, *packed.next_steps) for blob in _blobs_in(each.fields)}
        for blob in blobs - client.has:
            send = functools.partial(in_thread, self._send_blob, client, blob, may_abandon=True)
            await self._sending.run((client, blob), send, jobs)

    async def _pack(self, load: Callable[[], Task], jobs: JobGroup) -> _Packed:
        task = await in_thread(self._adapt, load, may_abandon=True)
        first, *later = [await self._pack_one(each, jobs) for each in (task, *next_steps(task))]
        packed = first.task._replace(next_steps=tuple(each.task for each in later))
        return _Packed(packed, first.images.union(*(each.images for each in later)))

    async def _pack_one(self, task: Task, jobs: JobGroup) -> _Packed:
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
        return _Packed(PackedTask(bare, fields), frozenset(images))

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
