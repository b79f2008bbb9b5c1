"""Starts the members of a group alike: from one snapshot, unless that would lose something."""

from collections.abc import Hashable

from agentenv._lru import LruCache
from agentenv._scheduler import in_thread
from agentenv.backends.base import Machine, MachineSpec
from agentenv.errors import SnapshotError
from agentenv.provisioning.future import (
    MachineFuture,
    MachineSource,
    Provisioned,
    discarding_on_error,
)
from agentenv.provisioning.launch_spec import LaunchSpec
from agentenv.provisioning.snapshot_cache import SnapshotCache, StartState

_KEPT_GROUPS = 1 << 16

# What a script can change beyond files and processes: mounts, System V IPC and addresses.
_LIST_KERNEL_STATE = """
while read -r _ point _; do echo "$point"; done </proc/self/mounts
for table in /proc/sysvipc/* /proc/net/fib_trie; do
    lines=0; while read -r _; do lines=$((lines + 1)); done <$table; echo $lines
done
"""


class GroupStarts:
    """The first member to ask runs the set-up. Its snapshot is kept until all have started."""

    def __init__(self, provisioner: MachineSource) -> None:
        self._provisioner = provisioner
        self._started: LruCache[Hashable, set[int]] = LruCache(_KEPT_GROUPS)

    @property
    def _snapshots(self) -> SnapshotCache:
        return self._provisioner.jobs.scheduler.service(SnapshotCache)

    async def provision(self, spec: LaunchSpec, spare: MachineFuture | None) -> Provisioned:
        assert spec.group
        provisioner, key = self._provisioner, (self, spec.group.id, spec.alone)
        own: Provisioned | None = None
        is_waiting = True

        async def set_up_first() -> StartState:
            nonlocal own
            first = await provisioner.provision(spec.alone, spare)
            with discarding_on_error(provisioner, first.machine):
                start = await self._snapshot_whole(first)
            self._count(key, set(), 1)
            if is_waiting:
                own = first
            else:
                provisioner.discard(first.machine)
            return start

        try:
            start = await self._snapshots.get(key, set_up_first, provisioner.jobs)
        except BaseException:
            is_waiting = False
            if own:
                provisioner.discard(own.machine)
            raise
        self._count(key, {spec.group.member}, spec.group.size)
        if own or not start.state:
            return own or await provisioner.provision(spec.alone, spare)
        machine, _ = await provisioner.provision(
            LaunchSpec(spec.machine, start.state, spec.network)
        )
        if machine.framebuffer:
            machine.framebuffer.show(start.frame)
        return Provisioned(machine, start.outputs)

    def _count(self, key: Hashable, members: set[int], size: int) -> None:
        members |= self._started.pop(key) or set()
        over = [(key, members)] if len(members) == size else self._started.put(key, members)
        for each, _ in over:
            self._snapshots.discard(each)

    async def _snapshot_whole(self, original: Provisioned) -> StartState:
        machine, outputs = original
        if not machine.spec.keeps_processes:
            clean = await self._snapshots.get(
                machine.spec, lambda: self._inspect_clean(machine.spec), self._provisioner.jobs
            )
            if clean.outputs["kernel"].data != (await _inspect(machine)).outputs["kernel"].data:
                return StartState(None)
        try:
            state = await in_thread(machine.capture, False)
        except SnapshotError:
            return StartState(None)
        return StartState(state, outputs, await machine.read_frame())

    async def _inspect_clean(self, spec: MachineSpec) -> StartState:
        machine, _ = await self._provisioner.provision(LaunchSpec(spec, needs_shell=False))
        try:
            return await _inspect(machine)
        finally:
            self._provisioner.discard(machine)

    def close(self) -> None:
        for key, _ in self._started.clear():
            self._snapshots.discard(key)


async def _inspect(machine: Machine) -> StartState:
    (pipeline := machine.pipeline()).inspect("kernel", _LIST_KERNEL_STATE)
    return StartState(None, await machine.execute(pipeline))
