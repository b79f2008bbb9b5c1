"""Brings images and tasks to nodes, each once, when an episode is about to need them."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray

from agentenv._filetree import FileTree
from agentenv._storage import OwnedDirectory, cache_directory
from agentenv.backends.selection import image_for
from agentenv.config import VmConfig
from agentenv.distributed.link import Link
from agentenv.distributed.messages import PackedTask, Parcel
from agentenv.errors import AgentEnvError, RecentFailure, TaskError
from agentenv.images.archives import read_host_path, spill, tar_chunks
from agentenv.network.rules import Rules
from agentenv.tasks.loading import name_at
from agentenv.tasks.task import Task
from agentenv.vector.options import EnvOptions
from agentenv.vector.seeds import task_index

KEPT_CHOSEN_TASKS = 1024

_CHUNK_BYTES = 16 << 20


class Courier:
    def __init__(self, options: EnvOptions) -> None:
        self._options = options
        self._spool = OwnedDirectory(cache_directory("parcels"))
        self.close = self._spool.close
        self._archives: dict[str, Path] = {}  # by digest
        self._parcels: dict[object, Parcel] = {}  # by what they were made from
        self._failures: dict[object, RecentFailure] = {}
        self._chosen: dict[int, tuple[Task, int, PackedTask]] = {}  # by the task's id
        self._numbers = itertools.count()

    def machine_parcels(self) -> dict[str, Parcel]:
        """For the env's own options."""
        vm = self._options.vm
        paths = {"rootfs": vm.rootfs, "snapshot_path": vm.snapshot_path}
        parcels = {name: self._pack_path(path) for name, path in paths.items() if path}
        return parcels or {"image": self._pack_image(vm, self._options.policy.network)}

    def deliver(self, link: Link, parcel: Parcel) -> None:
        if parcel in link.has:
            return
        if link.ask("lacks", parcel):
            with self._archives[parcel.digest].open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    link.ask("receive", parcel, chunk)
        link.ask("unpack", parcel)
        link.has.add(parcel)

    def deliver_task_for(self, link: Link, seed: int) -> None:
        tasks = self._options.tasks
        if (index := task_index(seed, len(tasks))) in link.has:
            return
        try:
            packed = self._pack(tasks[index])
            self._deliver_parcels(link, packed)
        except AgentEnvError as error:
            packed = PackedTask(Task("", name=name_at(tasks, index)), {}, error)
        link.ask("shelve", index, packed)
        if not packed.problem:
            link.has.add(index)

    def deliver_chosen(self, link: Link, task: Task) -> tuple[int, PackedTask]:
        """Its number lets the node tell that it has seen this task before."""
        if id(task) not in self._chosen:
            self._chosen[id(task)] = task, next(self._numbers), self._pack(task)
            if len(self._chosen) > KEPT_CHOSEN_TASKS:
                del self._chosen[next(iter(self._chosen))]
        _, number, packed = self._chosen[id(task)]
        self._deliver_parcels(link, packed)
        return number, packed

    def _deliver_parcels(self, link: Link, packed: PackedTask) -> None:
        for parcel in _parcels_in(packed.fields):
            self.deliver(link, parcel)

    def _pack(self, original: Task) -> PackedTask:
        options = self._options
        options.check_task(original)
        task = options.family.adapt(original)
        try:
            ray.cloudpickle.dumps(task.reward)
        except Exception as error:
            raise TaskError(
                f"The reward of {task.name!r} cannot be sent to a node: {error}"
            ) from error
        network = options.policy.network_for(task)
        fields: dict[str, Any] = {
            name: {k: self._pack_path(v) if isinstance(v, Path) else v for k, v in files.items()}
            for name, files in (("files", task.files), ("tests", task.tests))
        }
        for name, image in (("image", task.image), ("verify_image", task.verify_image)):
            if image:
                fields[name] = self._pack_image(options.vm_for(task, image), network)
        return PackedTask(dataclasses.replace(task, files={}, tests={}, solution=""), fields)

    def _pack_image(self, vm: VmConfig, network: Rules) -> Parcel:
        if (key := (vm.image, network.build)) not in self._parcels:
            with self._failures.setdefault(key, RecentFailure()):
                image = image_for(vm, network.build)
            self._archives[image.digest] = image.source
            self._parcels[key] = Parcel(image.digest, image.settings)
        return self._parcels[key]

    def _pack_path(self, path: Path) -> Parcel:
        if path not in self._parcels:
            try:
                (tree := FileTree()).put("/content", read_host_path(path))
                archive, digest = spill(tar_chunks(tree), self._spool.path, f"Packing {path.name}")
            except OSError as error:
                raise TaskError(f"Could not read its files: {error}") from error
            self._archives[digest] = archive
            self._parcels[path] = Parcel(digest)
        return self._parcels[path]


def _parcels_in(value: Any) -> Iterator[Parcel]:
    if isinstance(value, Parcel):
        yield value
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from _parcels_in(item)
