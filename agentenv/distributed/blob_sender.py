"""Sends images and tasks to nodes, each once, when an episode is about to need them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

from agentenv._filetree import FileTree
from agentenv._lru import LruCache
from agentenv._scheduler import JobGroup, in_thread
from agentenv._single_flight import SingleFlight
from agentenv._storage import OwnedDirectory, cache_directory
from agentenv.config import VmConfig
from agentenv.distributed.messages import BlobRef, PackedTask
from agentenv.distributed.node_client import NodeClient, NodeLostError
from agentenv.engine.episode import EpisodeRequest
from agentenv.engine.options import EnvOptions
from agentenv.engine.seeds import task_index
from agentenv.errors import AgentEnvError, TaskError
from agentenv.images.archives import read_host_path, spill, tar_chunks
from agentenv.network.rules import Rules
from agentenv.resolution.machines import image_for
from agentenv.tasks.loading import name_at
from agentenv.tasks.task import Task

KEPT_EXPLICIT_TASKS = 1024

_CHUNK_BYTES = 16 << 20


class BlobSender:
    """Its coroutines are jobs of the scheduler, and its plain methods block."""

    def __init__(self, options: EnvOptions) -> None:
        self._options = options
        self._spool = OwnedDirectory(cache_directory("parcels"))
        self.close = self._spool.close
        self._archives: dict[str, Path] = {}  # by digest
        self._blobs: dict[Hashable, BlobRef] = {}  # by what they were made from
        self._packing: SingleFlight[BlobRef] = SingleFlight()
        self._sending: SingleFlight[None] = SingleFlight(keeps_failures=False)
        # By the task's id, and with the task, so that no other can get that id.
        self._explicit: LruCache[int, tuple[int, PackedTask, Task]] = LruCache(KEPT_EXPLICIT_TASKS)
        self._numbers = itertools.count()

    def machine_blobs(self) -> dict[str, BlobRef]:
        """For the env's own options."""
        vm = self._options.vm
        paths = {"rootfs": vm.rootfs, "snapshot_path": vm.snapshot_path}
        blobs = {name: self._pack_path(path) for name, path in paths.items() if path}
        return blobs or {"image": self._pack_image(vm, self._options.security_policy.network)}

    def send_blob(self, client: NodeClient, blob: BlobRef) -> None:
        if blob in client.has:
            return
        if client.ask("lacks", blob):
            with self._archives[blob.digest].open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    client.ask("receive", blob, chunk)
        client.ask("unpack", blob)
        client.has.add(blob)

    async def send_task(
        self, client: NodeClient, request: EpisodeRequest, jobs: JobGroup
    ) -> tuple[int, PackedTask] | None:
        """Bring the node all that the request needs. An explicit task is returned, to go along."""
        if task := request.task:
            if not (known := self._explicit.get(id(task))):
                packed = await self._pack(lambda: task, jobs)
                known = self._explicit.get(id(task)) or (next(self._numbers), packed, task)
                self._explicit.put(id(task), known)
            await self._send_blobs(client, known[1], jobs)
            return known[:2]
        if (index := task_index(request.seed, len(self._options.tasks))) not in client.has:
            await self._sending.run(
                (client, index), lambda: self._send_listed(client, index, jobs), jobs
            )
        return None

    async def _send_listed(self, client: NodeClient, index: int, jobs: JobGroup) -> None:
        tasks = self._options.tasks
        try:
            packed = await self._pack(lambda: tasks[index], jobs)
            await self._send_blobs(client, packed, jobs)
        except NodeLostError:
            raise
        except AgentEnvError as error:
            packed = PackedTask(Task("", name=name_at(tasks, index)), {}, error)
        await in_thread(client.ask, "add_task", index, packed, may_abandon=True)
        if not packed.error:
            client.has.add(index)

    async def _send_blobs(self, client: NodeClient, packed: PackedTask, jobs: JobGroup) -> None:
        for blob in set(_blobs_in(packed.fields)) - client.has:
            send = functools.partial(in_thread, self.send_blob, client, blob, may_abandon=True)
            await self._sending.run((client, blob), send, jobs)

    async def _pack(self, load: Callable[[], Task], jobs: JobGroup) -> PackedTask:
        async def blob(key: Hashable, pack: Callable[..., BlobRef], *arguments: Any) -> BlobRef:
            job = functools.partial(in_thread, pack, *arguments, may_abandon=True)
            return self._blobs.get(key) or await self._packing.run(key, job, jobs)

        options, task = self._options, await in_thread(self._adapt, load, may_abandon=True)
        network = options.security_policy.network_for(task)
        fields: dict[str, Any] = {"files": dict(task.files), "tests": dict(task.tests)}
        for files in fields.values():
            for name, source in files.items():
                if isinstance(source, Path):
                    files[name] = await blob(source, self._pack_path, source)
        for name, image in (("image", task.image), ("verify_image", task.verify_image)):
            if image:
                vm = options.vm_for(task, image)
                fields[name] = await blob((vm.image, network.build), self._pack_image, vm, network)
        return PackedTask(dataclasses.replace(task, files={}, tests={}, solution=""), fields)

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

    def _pack_image(self, vm: VmConfig, network: Rules) -> BlobRef:
        image = image_for(vm, network.build)
        self._archives[image.digest] = image.source
        return self._blobs.setdefault(
            (vm.image, network.build), BlobRef(image.digest, image.settings)
        )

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
