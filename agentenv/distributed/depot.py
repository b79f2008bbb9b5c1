"""Where a node keeps what the courier brings."""

import dataclasses
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentenv._storage import OwnedDirectory, cache_directory, sha256_of, sync_to_disk
from agentenv.distributed.courier import KEPT_CHOSEN_TASKS
from agentenv.distributed.messages import PackedTask, Parcel
from agentenv.errors import ImageError
from agentenv.images import store
from agentenv.images.archives import read_tar
from agentenv.images.image import Image
from agentenv.tasks.loading import TaskSet
from agentenv.tasks.task import Task


class Depot:
    """Images go to the cache, and outlast the env. Tasks' files go when it does."""

    def __init__(self) -> None:
        self._folder = OwnedDirectory(cache_directory("parcels"))
        self.close = self._folder.close
        self._places: dict[Parcel, Any] = {}  # a path, or an image's name
        self._chosen: dict[int, Task] = {}

    def lacks(self, parcel: Parcel) -> bool:
        self._archive(parcel).unlink(missing_ok=True)  # of a delivery that was cut short
        if parcel.settings:
            return not store.archive_of(parcel.digest).exists()
        return parcel not in self._places

    def _archive(self, parcel: Parcel) -> Path:
        return self._folder.path / f"{parcel.digest}.tar"

    def receive(self, parcel: Parcel, chunk: bytes) -> None:
        with self._archive(parcel).open("ab") as file:
            file.write(chunk)

    def unpack(self, parcel: Parcel) -> None:
        archive = self._archive(parcel)
        if (is_new := archive.exists()) and sha256_of(archive) != parcel.digest:
            raise ImageError("An archive changed on its way to a node")
        if parcel.settings:
            image = Image(parcel.digest, store.archive_of(parcel.digest), parcel.settings)
            if is_new:
                sync_to_disk(archive)
                archive.rename(image.source)
            self._places[parcel] = name = store.id_of(image)
            store.remember(name, image)
        elif is_new:
            self._places[parcel] = place = self._folder.path / parcel.digest
            for path, node in read_tar(archive).root.children["content"].walk(str(place)):
                if node.is_directory:
                    os.mkdir(path)
                elif node.is_symlink:
                    os.symlink(node.target, path)
                    continue
                else:
                    with open(path, "xb") as file:
                        file.writelines(node.chunks())
                os.chmod(path, stat.S_IMODE(node.mode) | 0o700 * node.is_directory)
                os.utime(path, (node.mtime, node.mtime))
            archive.unlink()

    def resolve(self, value: Any) -> Any:
        """With each parcel replaced by its place on this node."""
        if isinstance(value, Mapping):
            return {key: self.resolve(item) for key, item in value.items()}
        return self._places[value] if isinstance(value, Parcel) else value

    def task_of(self, packed: PackedTask) -> Task:
        return dataclasses.replace(packed.task, **self.resolve(packed.fields))

    def chosen_task(self, number: int, packed: PackedTask) -> Task:
        if number not in self._chosen:
            if len(self._chosen) >= KEPT_CHOSEN_TASKS:
                del self._chosen[next(iter(self._chosen))]
            self._chosen[number] = self.task_of(packed)
        return self._chosen[number]


class Shelf(TaskSet):
    """The env's tasks, of which this node has those that its episodes need."""

    def __init__(self, count: int) -> None:
        self._names = [""] * count
        self._items: dict[int, Task | Exception] = {}

    def put(self, index: int, task: Task, problem: Exception | None) -> None:
        self._names[index], self._items[index] = task.name, problem or task

    def __getitem__(self, index: Any) -> Any:
        if isinstance(item := self._items[index], Exception):
            raise item
        return item
