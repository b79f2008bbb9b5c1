"""What machines use of this host, and what it has left, as the kernel tells."""

import os
import re
import resource
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agentenv._host.telemetry import Usage
from agentenv.machines.base import Machine
from agentenv.machines.namespace.cgroups import own_folders

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def _read(path: str | Path) -> str:
    """A process can end at any moment."""
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""


def _number(text: str, label: str) -> int:
    match = re.search(rf"^{label}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def _threads(pid: int) -> list[str]:
    with suppress(OSError):
        return [f"/proc/{pid}/task/{name}" for name in os.listdir(f"/proc/{pid}/task")]
    return []


def process_tree(pid: int) -> Iterator[int]:
    unvisited = [pid]
    while unvisited:
        yield (pid := unvisited.pop())
        for thread in _threads(pid):
            unvisited += map(int, _read(f"{thread}/children").split())


def _processes(machine: Machine) -> Iterator[int]:
    return process_tree(machine.process.pid) if machine.process.pidfd >= 0 else iter(())


def cpu_seconds(machine: Machine) -> float:
    total = 0.0
    for pid in _processes(machine):
        # Nanoseconds for what still runs, since most machines end before their first tick.
        total += (
            sum(int(_read(f"{t}/schedstat").partition(" ")[0] or 0) for t in _threads(pid)) / 1e9
        )
        reaped = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[13:15]
        total += sum(map(int, reaped)) / _TICKS_PER_SECOND
    return total


def memory_bytes(machine: Machine) -> int:
    """Pages that clones share are divided among them."""
    return sum(_number(_read(f"/proc/{p}/smaps_rollup"), "Pss:") for p in _processes(machine)) << 10


def available_memory() -> int:
    """In bytes: what the host has, or less if one of our cgroups is nearer to its limit."""
    headrooms = [_number(Path("/proc/meminfo").read_text(), "MemAvailable:") << 10]
    for folder in own_folders("memory"):
        for limit, used, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (most := _read(folder / limit).strip()).isdigit() and int(most) < 1 << 60:
                # The kernel drops its cache of files as it needs to, however much that is used.
                counts = _read(folder / "memory.stat")
                cache = sum(_number(counts, f"{prefix}{x}_file") for x in ("active", "inactive"))
                headrooms.append(int(most) - int(_read(folder / used) or 0) + cache)
    return min(headrooms)


def available_processes() -> int:
    """Threads count too."""
    kernel = min(int(_read(f"/proc/sys/kernel/{name}")) for name in ("pid_max", "threads-max"))
    headrooms = [kernel - int(_read("/proc/loadavg").split()[3].partition("/")[2])]
    for folder in own_folders("pids"):
        if (most := _read(folder / "pids.max").strip()).isdigit():
            headrooms.append(int(most) - int(_read(folder / "pids.current") or 0))
    return min(headrooms)


def available_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))


class _MachineMetrics:
    """All of this process's machines."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: set[Machine] = set()
        self._cpu_seconds = 0.0
        self._is_measuring = False

    def __len__(self) -> int:
        return len(self._seen)

    def __iter__(self) -> Iterator[Machine]:
        return iter(list(self._seen))

    def add(self, machine: Machine) -> None:
        self._seen.add(machine)

    def remove(self, machine: Machine) -> None:
        if self._is_measuring:
            self._count_cpu(machine)
        with self._lock:
            self._seen.discard(machine)

    def _count_cpu(self, machine: Machine) -> None:
        now = cpu_seconds(machine)
        with self._lock:
            if machine in self._seen and now > machine.counted_cpu_seconds:
                self._cpu_seconds += now - machine.counted_cpu_seconds
                machine.counted_cpu_seconds = now

    def threads(self) -> int:
        return sum(
            len(_threads(pid)) for machine in list(self._seen) for pid in _processes(machine)
        )

    def usage(self) -> Usage:
        """From the first call on, each machine's CPU time is read as it ends."""
        self._is_measuring = True
        machines = list(self._seen)
        for machine in machines:
            self._count_cpu(machine)
        sizes = list(map(memory_bytes, machines))
        return Usage(len(machines), self._cpu_seconds, sum(sizes), max(sizes, default=0))


machine_metrics = _MachineMetrics()
os.register_at_fork(after_in_child=lambda: _MachineMetrics.__init__(machine_metrics))
