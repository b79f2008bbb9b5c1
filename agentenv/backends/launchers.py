"""Shares one launcher among all of this process's users of a spec."""

import dataclasses
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from agentenv.backends.base import Launcher, Machine, MachineSpec
from agentenv.backends.firecracker.launcher import FirecrackerLauncher
from agentenv.backends.host_kernel import require_system_calls
from agentenv.backends.namespace.launcher import NamespaceLauncher

_KINDS: dict[str, type[FirecrackerLauncher | NamespaceLauncher]] = {
    "firecracker": FirecrackerLauncher,
    "namespace": NamespaceLauncher,
}


@dataclasses.dataclass
class _Entry:
    users: int = 0
    launcher: Launcher | None = None
    # Starting one can mean unpacking an image, which must not hold up the others.
    starting: threading.Lock = dataclasses.field(default_factory=threading.Lock)


_lock = threading.Lock()
_entries: dict[MachineSpec, _Entry] = {}


def acquire_launcher(spec: MachineSpec) -> Launcher:
    require_system_calls()
    with _lock:
        entry = _entries.get(spec) or _entries.setdefault(spec, _Entry())
        entry.users += 1
    try:
        with entry.starting:
            entry.launcher = entry.launcher or _KINDS[spec.backend](spec)
            return entry.launcher
    except BaseException:
        release_launcher(spec)
        raise


def release_launcher(spec: MachineSpec) -> None:
    with _lock:
        entry = _entries[spec]
        entry.users -= 1
        if entry.users:
            return
        del _entries[spec]
    if entry.launcher:
        entry.launcher.close()


@contextmanager
def lone_machine(spec: MachineSpec) -> Iterator[Machine]:
    """A clean machine, started on this thread."""
    launcher = acquire_launcher(spec)
    try:
        with closing(launcher.launch(None)) as machine:
            yield machine
    finally:
        release_launcher(spec)


def _start_afresh() -> None:
    global _lock, _entries
    _inherited.append(_entries)
    _lock, _entries = threading.Lock(), {}


# A forked child must neither use its parent's launchers nor let them be collected.
_inherited: list[object] = []
os.register_at_fork(after_in_child=_start_afresh)
