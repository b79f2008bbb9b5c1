"""Snapshots that many episodes start from: in memory up to a size, and then on disk."""

import asyncio
import functools
import itertools
import logging
import os
import shutil
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from agentenv._core.channel import Reply
from agentenv._host import telemetry
from agentenv._host.frozen import Frozen
from agentenv._host.lru import LruCache
from agentenv._host.scheduler import JobGroup, in_thread
from agentenv._host.single_flight import SingleFlight
from agentenv._host.storage import OwnedDirectory, cache_directory, copy_sparse, file_stamp, path_of
from agentenv.errors import SnapshotError
from agentenv.machines.base import IMAGE_FILE, State
from agentenv.machines.usage import available_memory

# Of the memory and of the disk, the snapshots may take this share of what was free.
MEMORY_SHARE, DISK_SHARE = 1 / 8, 1 / 4

# One in memory holds descriptors, so it counts as this share of the limit at least.
_LEAST_SHARE = 1 / 64


class StartState(NamedTuple):
    """A machine after its set-up steps. With no `state`, a snapshot could not hold it."""

    state: State | None
    outputs: Mapping[str, Reply] = Frozen()
    frame: bytes = b""

    @property
    def size(self) -> int:
        files = self.state.files.items() if self.state else ()
        blocks = sum(
            os.fstat(file.fileno()).st_blocks for name, file in files if name != IMAGE_FILE
        )
        return 512 * blocks + len(self.frame) + (self.state.shared_bytes if self.state else 0)


class _Spilled(NamedTuple):
    folder: Path
    size: int
    image: tuple[str, int, int] | None  # A whole disk stays where it is, known by its stamp.
    facts: Mapping[str, Any]
    outputs: Mapping[str, Reply]

    @classmethod
    def write(cls, start: StartState, folder: Path) -> "_Spilled":
        assert start.state
        folder.mkdir()
        (folder / "frame").write_bytes(start.frame)
        state = start.state.standalone()
        for name in state.files.keys() - {IMAGE_FILE}:
            with (folder / name).open("wb", buffering=0) as copy:
                copy_sparse(state.files[name], copy)
        disk = start.state.files.get(IMAGE_FILE)
        image = file_stamp(path_of(disk).readlink()) if disk else None
        return cls(folder, start.size, image, start.state.facts, start.outputs)

    def read(self) -> StartState | None:
        """Nothing, if its files or its image have gone."""
        with suppress(FileNotFoundError), ExitStack() as undo:
            paths = {path.name: path for path in self.folder.iterdir()}
            if self.image:
                paths[IMAGE_FILE] = Path(self.image[0])
            if not self.image or file_stamp(paths[IMAGE_FILE]) == self.image:
                frame = paths.pop("frame", self.folder / "frame").read_bytes()
                files = {name: undo.enter_context(path.open("rb")) for name, path in paths.items()}
                undo.pop_all()
                return StartState(State(files, self.facts), self.outputs, frame)
        return None


class SnapshotCache:
    """A service of the scheduler, so that all envs of the process make each snapshot once."""

    def __init__(self) -> None:
        limit = int(available_memory() * MEMORY_SHARE)
        least = int(limit * _LEAST_SHARE)
        self._memory: LruCache[Hashable, StartState]
        self._memory = LruCache(limit, lambda start: max(start.size, least))
        self._spilling: dict[Hashable, StartState] = {}
        self._making: SingleFlight[StartState] = SingleFlight()
        self._chores: set[asyncio.Future[None]] = set()
        self._names = map(str, itertools.count())
        self._resources = ExitStack()

    @functools.cached_property
    def _folder(self) -> Path:
        return self._resources.enter_context(OwnedDirectory(cache_directory("snapshots"))).path

    @functools.cached_property
    def _disk(self) -> LruCache[Hashable, _Spilled]:
        limit = int(shutil.disk_usage(cache_directory()).free * DISK_SHARE)
        return LruCache(limit, lambda spilled: spilled.size + (1 << 16))

    async def get(
        self, key: Hashable, make: Callable[[], Awaitable[StartState]], jobs: JobGroup
    ) -> StartState:
        """`make` runs among `jobs`, if no one has made this snapshot or is making it."""

        async def find() -> StartState:
            if (spilled := self._disk.get(key)) and (start := await in_thread(spilled.read)):
                return start
            if self._chores:  # Or a slow disk would let evicted ones pile up in memory.
                await asyncio.wait(self._chores)
            start = await make()
            for old_key, old in self._memory.put(key, start):
                if old.state:
                    self._spilling[old_key] = old
                    self._in_background(self._spill(old_key, old))
            return start

        start = self._memory.get(key) or self._spilling.get(key)
        if start and start.state and not start.state.is_intact():
            self._memory.pop(key)
            self._spilling.pop(key, None)
            start = None
        return start or await self._making.run(key, find, jobs)

    async def peek(self, key: Hashable) -> StartState | None:
        """Without making it."""
        start, spilled = self._memory.get(key) or self._spilling.get(key), self._disk.get(key)
        return start or (await in_thread(spilled.read) if spilled else None)

    def discard(self, key: Hashable) -> None:
        self._making.cancel(key)
        self._memory.pop(key)
        self._spilling.pop(key, None)
        if spilled := self._disk.pop(key):
            self._remove(spilled.folder)

    async def _spill(self, key: Hashable, start: StartState) -> None:
        folder = None
        try:
            folder = self._folder / next(self._names)
            spilled = await in_thread(_Spilled.write, start, folder)
            if key in self._spilling:
                folder = None
                for _, evicted in self._disk.put(key, spilled):
                    self._remove(evicted.folder)
        except (OSError, SnapshotError) as error:  # It is made again when it is next needed.
            telemetry.log(logging.WARNING, "snapshot_dropped", error=str(error))
        self._spilling.pop(key, None)
        if folder:
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        self._in_background(in_thread(shutil.rmtree, folder, True))

    def _in_background(self, chore: Awaitable[None]) -> None:
        self._chores.add(task := asyncio.ensure_future(chore))
        task.add_done_callback(self._chores.discard)

    async def close(self) -> None:
        while self._chores:
            await asyncio.wait(self._chores)
        self._memory.clear()
        self._resources.close()
