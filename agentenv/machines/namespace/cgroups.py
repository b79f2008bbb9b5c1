"""Holds each machine to its memory, processes and CPUs, where the host lets us make cgroups."""

import errno
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from agentenv._core.jobs import peek
from agentenv._host.storage import OwnedDirectory
from agentenv.machines.base import MachineSpec

_ROOT = Path("/sys/fs/cgroup")
_NEEDED = {"memory", "pids"}
_WANTED = ("memory", "pids", "cpu")
_PERIOD_US = 100_000
_V1_PEAKS = ("memory.max_usage_in_bytes", "memory.memsw.max_usage_in_bytes")

# Room for the guest agent and the verifier, beyond the policy's own RLIMIT_NPROC.
_SPARE_PROCESSES = 64


class MemoryEvents(NamedTuple):
    """How often the OOM killer has struck in a cgroup, and the cgroup has reached its own limit."""

    kills: int = 0
    limit_hits: int = 0
    has_peaked: bool = False  # at that limit, where the hits are not counted

    def since(self, before: "MemoryEvents") -> "MemoryEvents":
        hits = self.limit_hits - before.limit_hits + self.has_peaked
        return MemoryEvents(self.kills - before.kills, hits)


def _count(text: bytes, label: bytes = b"") -> int:
    match = re.search(rb"^%b(\d+)" % label, text, re.MULTILINE)
    return int(match[1]) if match else 0


def _own_cgroups() -> dict[str, str]:
    """Our cgroup by controller. Version 2's is under the empty name."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name: path.lstrip("/") for _, names, path in rows for name in names.split(",")}


def own_folders(controller: str) -> list[Path]:
    """Our cgroup and those above it, whose limits bind us."""
    name = "" if is_unified() else controller
    own = _ROOT / name / _own_cgroups().get(name, "")
    return [folder for folder in (own, *own.parents) if folder.is_relative_to(_ROOT)]


def _find_v2_parent(own: Path) -> dict[str, Path]:
    """A cgroup with processes cannot share out controllers, so this is usually an ancestor."""
    for folder in (own, *own.parents):
        if not folder.is_relative_to(_ROOT) or not os.access(folder / "cgroup.procs", os.W_OK):
            break
        control = folder / "cgroup.subtree_control"
        if not (folder / "cgroup.type").exists():  # Only the true root lacks it.
            for name in _WANTED:
                with suppress(OSError):
                    control.write_text(f"+{name}")
        if os.access(folder, os.W_OK) and (enabled := set(control.read_text().split())) >= _NEEDED:
            return {name: folder for name in _WANTED if name in enabled}
    return {}


def _own_v1_folder(controller: str, path: str) -> Path:
    """In a container, the mount's top is our cgroup itself."""
    top = (_ROOT / controller).resolve()
    return top / path if (top / path).exists() else top


def find_parents() -> dict[str, Path]:
    """Where we may make cgroups, by controller. Empty unless memory and pids are among them."""
    own = _own_cgroups()
    if is_unified():
        return _find_v2_parent(_ROOT / own.get("", ""))
    folders = {
        name: _own_v1_folder(name, own[name]) for name in (*_WANTED, "cpuacct") if name in own
    }
    parents = {name: folder for name, folder in folders.items() if os.access(folder, os.W_OK)}
    return parents if parents.keys() >= _NEEDED else {}


def is_unified() -> bool:
    return (_ROOT / "cgroup.controllers").exists()


def _limits(spec: MachineSpec, controller: str) -> Iterator[tuple[str, object]]:
    memory, quota = spec.mem_size_mib << 20, spec.vcpus * _PERIOD_US
    if controller == "pids":
        yield "pids.max", spec.max_processes + _SPARE_PROCESSES
    elif controller == "cpu":
        yield ("cpu.max", f"{quota} {_PERIOD_US}") if is_unified() else ("cpu.cfs_quota_us", quota)
    elif controller == "cpuacct":  # It only counts.
        return
    elif is_unified():
        # A set-up must not leave cgroups of its own for the next episode.
        yield from [("memory.max", memory), ("memory.swap.max", 0), ("cgroup.max.descendants", 0)]
    else:
        yield from [("memory.limit_in_bytes", memory), ("memory.memsw.limit_in_bytes", memory)]


def _remove(folder: Path) -> None:
    """A dying process can linger for a moment."""
    with suppress(OSError):
        for child in filter(os.DirEntry.is_dir, list(os.scandir(folder))):
            _remove(Path(child))
    for _ in range(100):
        with suppress(OSError):
            folder.rmdir()
        if not folder.exists():
            return
        time.sleep(0.01)


class Cgroups:
    """One cgroup for each live machine. They are reused, since making one is slow."""

    def __init__(self, spec: MachineSpec) -> None:
        self.unified = is_unified()
        self._spec = spec
        self._names = map(str, itertools.count())
        self._free: list[str] = []
        self._folders: dict[Path, list[str]] = {}  # each with its controllers
        self._folder_of: dict[str, bytes] = {}  # by controller
        parents = find_parents()
        with ExitStack() as stack:
            for parent in dict.fromkeys(parents.values()):
                folder = stack.enter_context(OwnedDirectory(parent, _remove)).path
                names = self._folders[folder] = [n for n in parents if parents[n] == parent]
                self._folder_of |= dict.fromkeys(names, os.fsencode(folder))
                if self.unified:
                    folder.chmod(0o711)  # so that a machine can mount its own
                    (folder / "cgroup.subtree_control").write_text("+" + " +".join(names))
            self.close = stack.pop_all().close

    def take(self) -> str:
        with suppress(IndexError):
            return self._free.pop()
        name = next(self._names)
        for folder, controllers in self._folders.items():
            (folder / name).mkdir()
            for controller in controllers:
                for file, value in _limits(self._spec, controller):
                    self._set(folder / name / file, value)
        return name

    @staticmethod
    def _set(file: Path, value: object) -> None:
        try:
            if file.exists():  # Swap accounting and CPU quotas are kernel options.
                file.write_text(str(value))
        except OSError as error:
            # Version 1 refuses a quota above its parent's, which then binds us anyway.
            if (error.errno, file.name) != (errno.EINVAL, "cpu.cfs_quota_us"):
                raise

    def peek(self, name: str, file: str) -> bytes:
        folder = self._folder_of.get(file.partition(".")[0])
        return peek(b"%b/%b/%b" % (folder, name.encode(), file.encode())) if folder else b""

    def set_idle(self, name: str, is_idle: bool) -> None:
        """It may be gone, and kernels before 5.15 lack the setting."""
        if folder := self._folder_of.get("cpu"):
            with suppress(OSError):
                self._set(Path(os.fsdecode(folder), name, "cpu.idle"), int(is_idle))

    def memory_events(self, name: str) -> MemoryEvents:
        if self.unified:
            events = self.peek(name, "memory.events")
            return MemoryEvents(_count(events, b"oom_kill "), _count(events, b"oom "))
        kills = _count(self.peek(name, "memory.oom_control"), b"oom_kill ")
        return MemoryEvents(kills, has_peaked=self._has_peaked(name))

    def _has_peaked(self, name: str) -> bool:
        """Version 1's `failcnt` would tell, but stays 0 on recent kernels."""
        peak = max(_count(self.peek(name, file)) for file in _V1_PEAKS)
        return peak >= (self._spec.mem_size_mib - 1) << 20

    def begin_memory_events(self, name: str) -> MemoryEvents:
        """For a new episode, whose own are those `since` these."""
        if (events := self.memory_events(name)).has_peaked:
            for file in _V1_PEAKS:
                self._set(Path(os.fsdecode(self._folder_of["memory"]), name, file), 0)
        return events

    def process_count(self, name: str) -> int:
        return _count(self.peek(name, "pids.current"))

    def give_back(self, name: str) -> None:
        self._free.append(name)

    def remove(self, name: str) -> None:
        for folder in self._folders:
            _remove(folder / name)

    def folders_of(self, name: str) -> list[bytes]:
        return [os.fsencode(f"{folder}/{name}") for folder in self._folders]


class Cgroup(NamedTuple):
    """One machine's, or with no name their parent."""

    owner: Cgroups
    name: str

    @property
    def parent(self) -> "Cgroup":
        return Cgroup(self.owner, "")

    def cpu_time(self) -> int:
        if self.owner.unified:
            return _count(self.owner.peek(self.name, "cpu.stat"), b"usage_usec ")
        return _count(self.owner.peek(self.name, "cpuacct.usage"))

    def anonymous_memory(self) -> int:
        return _count(self.owner.peek(self.name, "memory.stat"), b"(?:anon|rss) ")

    def set_idle(self, is_idle: bool) -> None:
        """An idle one runs only when no other wants the CPU."""
        self.owner.set_idle(self.name, is_idle)
