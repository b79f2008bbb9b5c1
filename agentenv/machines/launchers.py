"""Shares one launcher among all of this process's users of a spec."""

import asyncio
import dataclasses
from contextlib import suppress

from agentenv._host.kernel import require_system_calls
from agentenv._host.scheduler import in_thread
from agentenv.images.cache import eviction
from agentenv.machines.base import Launcher, MachineSpec
from agentenv.machines.firecracker.launcher import FirecrackerLauncher
from agentenv.machines.namespace.launcher import NamespaceLauncher

_KINDS: dict[str, type[FirecrackerLauncher | NamespaceLauncher]] = {
    "firecracker": FirecrackerLauncher,
    "namespace": NamespaceLauncher,
}


@dataclasses.dataclass
class _Entry:
    users: int = 0
    launcher: Launcher | None = None
    starting: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)

    def start(self, spec: MachineSpec) -> None:
        require_system_calls()
        self.launcher = launcher = _KINDS[spec.backend](spec)
        with suppress(OSError):
            launcher.is_cache_full = not eviction.trim()


class Launchers:
    """A service of the scheduler. A launcher lasts while it has users."""

    def __init__(self) -> None:
        self._entries: dict[MachineSpec, _Entry] = {}
        self._closing: set[asyncio.Task[None]] = set()

    async def acquire(self, spec: MachineSpec) -> Launcher:
        """The first call can mean getting or unpacking an image, which holds up no other spec."""
        entry = self._entries.get(spec) or self._entries.setdefault(spec, _Entry())
        entry.users += 1
        try:
            async with entry.starting:
                if not entry.launcher:
                    await in_thread(entry.start, spec)
        except BaseException:
            self.release(spec)
            raise
        assert entry.launcher
        return entry.launcher

    def retain(self, spec: MachineSpec) -> None:
        """Like `acquire`, for a launcher that has a user."""
        self._entries[spec].users += 1

    def release(self, spec: MachineSpec) -> None:
        entry = self._entries[spec]
        entry.users -= 1
        if not entry.users and self._entries.pop(spec) and entry.launcher:
            self._closing.add(task := asyncio.ensure_future(in_thread(entry.launcher.close)))
            task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        """Wait until those that were released have closed."""
        if self._closing:
            await asyncio.wait(self._closing)
