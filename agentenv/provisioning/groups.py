"""Starts the members of a group alike: from one snapshot, unless that would lose something."""

import collections
import dataclasses
from collections.abc import Hashable

from agentenv._lru import LruCache
from agentenv._single_flight import SingleFlight
from agentenv.backends.base import Machine, MachineSpec
from agentenv.errors import SnapshotError
from agentenv.provisioning.future import MachineFuture, MachineSource, Provisioned
from agentenv.provisioning.launch_spec import LaunchSpec
from agentenv.provisioning.snapshot_cache import SnapshotCache, StartState

_KEPT_SERIES, _KEPT_SPECS = 1 << 16, 1024

# What a script can change beyond files and processes: mounts, System V IPC, addresses and sysctls.
_LIST_KERNEL_STATE = """
while read -r _ point _; do echo "$point"; done </proc/self/mounts
for table in /proc/sysvipc/* /proc/net/fib_trie; do
    lines=0; while read -r _; do lines=$((lines + 1)); done <$table; echo $lines
done
cd /proc/sys; exec 2>&-
for setting in net/core/* net/ipv4/* kernel/shm* kernel/msg* kernel/sem; do
    test -f $setting && read -r value <$setting && echo $value
done
"""


@dataclasses.dataclass
class _Series:
    """One set of envs: the newest group that each member has asked for, and the groups' keys."""

    newest: dict[int, int] = dataclasses.field(default_factory=dict)
    waiting: collections.Counter[tuple[int, Hashable]] = dataclasses.field(
        default_factory=collections.Counter
    )


class GroupStarts:
    """One machine runs a group's set-up. Its snapshot is kept while a member may still want it."""

    def __init__(self, provisioner: MachineSource) -> None:
        self._provisioner = provisioner
        self._series: LruCache[Hashable, _Series] = LruCache(_KEPT_SERIES)
        self._lossy: LruCache[LaunchSpec, bool] = LruCache(_KEPT_SPECS)  # whatever the seed
        self._clean_states: LruCache[MachineSpec, bytes] = LruCache(_KEPT_SPECS)
        self._inspecting: SingleFlight[bytes] = SingleFlight()

    @property
    def _snapshots(self) -> SnapshotCache:
        return self._provisioner.jobs.scheduler.service(SnapshotCache)

    async def provision(self, spec: LaunchSpec, spare: MachineFuture | None) -> Provisioned:
        assert spec.group
        provisioner, group, alone = self._provisioner, spec.group, spec.alone
        key, series = (
            (group.id, (self, group.series, alone)),
            self._series.get(group.series) or _Series(),
        )
        self._forget(self._series.put(group.series, series))
        series.newest[group.member] = max(group.id, series.newest.get(group.member, 0))
        series.waiting[key] += 1
        try:
            start = await self._snapshots.get(
                key, lambda: self._set_up(alone, spare), provisioner.jobs
            )
        finally:
            series.waiting[key] -= 1
            self._drop_passed(series, group.size)
        if not start.state:
            return await provisioner.provision(alone, spare)
        machine, _ = await provisioner.provision(
            LaunchSpec(spec.machine, start.state, spec.network)
        )
        if machine.framebuffer:
            machine.framebuffer.show(start.frame)
        return Provisioned(machine, start.outputs)

    def _drop_passed(self, series: _Series, size: int) -> None:
        reached = min(series.newest.values()) if len(series.newest) == size else -1
        for key in [
            key for key, count in series.waiting.items() if key[0] <= reached and not count
        ]:
            del series.waiting[key]
            self._snapshots.discard(key)

    def _forget(self, evicted: list[tuple[Hashable, _Series]]) -> None:
        for _, series in evicted:
            for key in series.waiting:
                self._snapshots.discard(key)

    def close(self) -> None:
        self._forget(self._series.clear())

    async def _set_up(self, spec: LaunchSpec, spare: MachineFuture | None) -> StartState:
        """With no state, if a snapshot would lose something."""
        if self._lossy.get(unseeded := spec._replace(seed=0)):
            return StartState(None)
        machine, outputs = await self._provisioner.provision(spec, spare)
        try:
            if machine.spec.keeps_processes or await self._has_clean_kernel_state(machine):
                frame = await machine.read_frame()
                return StartState(await machine.capture_last(False), outputs, frame)
        except SnapshotError:  # It has left processes running.
            pass
        finally:
            self._provisioner.discard(machine)
        self._lossy.put(unseeded, True)
        return StartState(None)

    async def _has_clean_kernel_state(self, machine: Machine) -> bool:
        spec, provisioner = machine.spec, self._provisioner

        async def inspect_clean() -> bytes:
            clean, _ = await provisioner.provision(LaunchSpec(spec, needs_shell=False))
            try:
                self._clean_states.put(spec, listing := await _kernel_state(clean))
            finally:
                provisioner.discard(clean)
            return listing

        expected = self._clean_states.get(spec) or await self._inspecting.run(
            spec, inspect_clean, provisioner.jobs
        )
        return await _kernel_state(machine) == expected


async def _kernel_state(machine: Machine) -> bytes:
    (pipeline := machine.pipeline()).inspect("listing", _LIST_KERNEL_STATE)
    return (await machine.execute(pipeline))["listing"].data
