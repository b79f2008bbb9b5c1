"""Where a node keeps the tasks and files that it is sent."""

import dataclasses
import os
import stat
from pathlib import Path
from typing import Any

from agentenv._host.frozen import Frozen
from agentenv._host.lru import LruCache
from agentenv._host.storage import OwnedDirectory, cache_directory, sha256_of
from agentenv.distributed.blob_sender import KEPT_EXPLICIT_TASKS
from agentenv.distributed.messages import VOLUME_SOURCES, BlobRef, PackedTask
from agentenv.errors import ImageError
from agentenv.images.formats.archives import read_tar
from agentenv.tasks.loading import TaskSet
from agentenv.tasks.task import Task, conventions_of, with_conventions


class BlobCache:
    """Its files go when the env does."""

    def __init__(self) -> None:
        self._folder = OwnedDirectory(cache_directory("parcels"))
        self.close = self._folder.close
        self._places: dict[BlobRef, Path] = {}
        self._explicit: LruCache[int, Task] = LruCache(KEPT_EXPLICIT_TASKS)

    def lacks(self, blob: BlobRef) -> bool:
        self._archive(blob).unlink(missing_ok=True)  # of a delivery that was cut short
        return blob not in self._places

    def _archive(self, blob: BlobRef) -> Path:
        return self._folder.path / f"{blob.digest}.tar"

    def receive(self, blob: BlobRef, chunk: bytes) -> None:
        with self._archive(blob).open("ab") as file:
            file.write(chunk)

    def unpack(self, blob: BlobRef) -> None:
        archive = self._archive(blob)
        if sha256_of(archive) != blob.digest:
            raise ImageError("An archive changed on its way to a node")
        self._places[blob] = place = self._folder.path / blob.digest
        for path, node in read_tar(archive).root.children["content"].walk(str(place)):
            if node.is_directory:
                os.mkdir(path)
            elif node.is_symlink:
                os.symlink(node.target, path)
                continue
            else:
                with open(path, "xb") as file:
                    file.writelines(node.chunks())
            os.chmod(path, stat.S_IMODE(node.mode) | (0o700 if node.is_directory else 0))
            os.utime(path, (node.mtime, node.mtime))
        archive.unlink()

    def resolve(self, value: Any) -> Any:
        """With each blob replaced by its place on this node."""
        if isinstance(value, dict):
            return {key: self.resolve(item) for key, item in value.items()}
        return self._places[value] if isinstance(value, BlobRef) else value

    def task_of(self, packed: PackedTask) -> Task:
        sources = (fields := self.resolve(packed.fields)).pop(VOLUME_SOURCES, {})
        containers = {
            name: each._replace(
                volumes=tuple(
                    v._replace(source=sources[name, n]) for n, v in enumerate(each.volumes)
                )
            )
            for name, each in conventions_of(packed.task).containers.items()
        }
        return with_conventions(
            dataclasses.replace(packed.task, **fields),
            containers=Frozen(containers),
            next_steps=tuple(map(self.task_of, packed.next_steps)),
        )

    def explicit_task(self, number: int, packed: PackedTask) -> Task:
        """The same object each time, so that its files are read only once for its digest."""
        if not (task := self._explicit.get(number)):
            self._explicit.put(number, task := self.task_of(packed))
        return task


class ReceivedTasks(TaskSet):
    """The env's tasks, of which this node has those that its episodes need."""

    def __init__(self, count: int) -> None:
        super().__init__({}, None)
        self._files.names = [""] * count
        self._items: dict[int, Task | Exception] = {}

    def put(self, index: int, task: Task, error: Exception | None) -> None:
        self._files.names[index], self._items[index] = task.name, error or task

    def __getitem__(self, index: Any) -> Any:
        if isinstance(item := self._items[index], Exception):
            raise type(item)(*item.args)
        return item
