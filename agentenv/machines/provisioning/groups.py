"""Starts the members of a group alike.

One machine runs the set-up, and the members start from its snapshot. On `namespace` that would
lose the memory of running programs. So there each member runs the set-up itself, and keeps the
result if it is like the first machine's. Otherwise it takes the snapshot, and starts those
programs again. So it does at once if a sidecar has data that cannot be compared.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from agentenv._host.frozen import Frozen
from agentenv._host.lru import LruCache
from agentenv._host.scheduler import PRIORITY, in_thread
from agentenv._host.single_flight import SingleFlight
from agentenv.errors import SnapshotError, TaskError
from agentenv.machines.base import Machine, MachineSpec
from agentenv.machines.guest.listing import changed_files, data_digests, is_runtime_file
from agentenv.machines.guest.pipeline import Pipeline
from agentenv.machines.guest.state import Service
from agentenv.machines.provisioning.future import MachineFuture, MachineSource, Provisioned
from agentenv.machines.provisioning.launch_spec import INSTRUCTION_SUFFIX, Group, LaunchSpec
from agentenv.machines.provisioning.leftovers import kernel_state, restart_of_jobs
from agentenv.machines.provisioning.snapshot_cache import SnapshotCache, StartState

_KEPT_SERIES, _KEPT_SPECS = 1 << 16, 1024

_Problem = Mapping[str, str]  # each file of a start, and its instruction


@dataclasses.dataclass
class Model:
    """A start that its snapshot does not wholly hold."""

    problem: _Problem
    obstacle: str = ""  # why its snapshot will not do even with a restart
    jobs: Service | None = None
    data: Mapping[str, str] = Frozen()  # digests of its sidecars', if those are compared
    restarted: _Problem | None = None  # as the first member to restart had it

    def restart_jobs(self, guest: Pipeline, seed: int) -> None:
        if self.jobs:
            guest.start_services([self.jobs])


class GroupStart(NamedTuple):
    """All that a member needs to start as the others did, with that seed and those layers."""

    start: StartState
    model: Model | None
    seed: int
    layers: tuple[str, ...]


_Key = tuple[int, tuple[object, Hashable, LaunchSpec]]  # a group's id, and whose start it is


@dataclasses.dataclass
class _Series:
    """One set of envs: the newest group that each member has begun, and the groups' keys."""

    newest: dict[int, int] = dataclasses.field(default_factory=dict)
    waiting: collections.Counter[_Key] = dataclasses.field(default_factory=collections.Counter)
    models: dict[Hashable, Model] = dataclasses.field(default_factory=dict)
    loaded: dict[int, GroupStart] = dataclasses.field(default_factory=dict)  # by the groups' ids


class GroupStarts:
    """One machine runs a group's set-up. Its snapshot is kept while a member may still want it."""

    def __init__(self, provisioner: MachineSource) -> None:
        self._provisioner = provisioner
        self._series: LruCache[Hashable, _Series] = LruCache(_KEPT_SERIES)
        self._unrepeatable: LruCache[LaunchSpec, bool] = LruCache(_KEPT_SPECS)  # whatever the seed
        self._has_same_data: LruCache[LaunchSpec, bool] = LruCache(_KEPT_SPECS)  # at every start
        self._clean_states: LruCache[MachineSpec, bytes] = LruCache(_KEPT_SPECS)
        self._inspecting: SingleFlight[bytes] = SingleFlight()

    @property
    def _snapshots(self) -> SnapshotCache:
        return self._provisioner.jobs.scheduler.service(SnapshotCache)

    async def provision(self, spec: LaunchSpec, spare: MachineFuture | None) -> Provisioned:
        assert spec.group
        provisioner, group, alone = self._provisioner, spec.group, spec.alone
        key, series = (group.id, (self, group.series, alone)), self._series_of(group)
        # A member that asks only for its spare has yet to play that start, so a save needs it.
        begun = group.id - (0 if PRIORITY.get().is_urgent else group.stride)
        series.newest[group.member] = max(begun, series.newest.get(group.member, 0))
        series.waiting[key] += 1

        async def set_up() -> StartState:
            loaded = series.loaded.get(group.id)
            if loaded and (loaded.seed, loaded.layers) == (spec.seed, spec.machine.layers):
                start, model, *_ = loaded
            else:
                start, model = await self._set_up(alone, spare)
            if model:
                series.models[key] = model
            return start

        try:
            start = await self._snapshots.get(key, set_up, provisioner.jobs)
            model = series.models.get(key)
        finally:
            series.waiting[key] -= 1
            self._drop_passed(series, group.size)
        if model:
            return await self._start_like(model, start, alone)
        machine, _ = await provisioner.provision(
            LaunchSpec(spec.machine, start.state, spec.network)
        )
        if machine.framebuffer:
            machine.framebuffer.show(start.frame)
        return Provisioned(machine, start.outputs)

    def _series_of(self, group: Group) -> _Series:
        series = self._series.get(group.series) or _Series()
        self._forget(self._series.put(group.series, series))
        return series

    async def start_of(self, group: Group) -> GroupStart | None:
        """For a save. Nothing, if its members need none, or it is gone."""
        series = self._series_of(group)
        for key in [key for key in reversed(series.waiting) if key[0] == group.id]:
            if start := await self._snapshots.peek(key):
                *_, spec = key[1]
                return GroupStart(start, series.models.get(key), spec.seed, spec.machine.layers)
        return series.loaded.get(group.id)

    async def rewind(self, members: Iterable[Group], starts: Mapping[Group, GroupStart]) -> None:
        """After a load, which has put those members back in those groups."""
        for group in members:
            (series := self._series_of(group)).newest[group.member] = group.id
            series.loaded.clear()
        for group, start in starts.items():
            (series := self._series_of(group)).loaded[group.id] = start
            self._drop(series, group.id.__eq__)

    async def _start_like(self, model: Model, start: StartState, spec: LaunchSpec) -> Provisioned:
        provisioner, unseeded = self._provisioner, spec._replace(seed=0)
        if model.obstacle or not self._unrepeatable.get(unseeded):
            own = await provisioner.provision(spec)
            if not (differences := await self._compare(own, model, is_restarted=False)):
                if model.data and INSTRUCTION_SUFFIX not in own.outputs:  # It has no set-up script.
                    self._has_same_data.put(unseeded, True)
                return own
            if model.obstacle:
                raise _unequal(differences, f"no snapshot can hold it, since {model.obstacle}")
            self._unrepeatable.put(unseeded, True)
        restart = LaunchSpec(spec.machine, start.state, spec.network, setup=(model.restart_jobs,))
        member = Provisioned((await provisioner.provision(restart)).machine, start.outputs)
        if differences := await self._compare(member, model, is_restarted=True):
            raise _unequal(differences, "its services write those anew each time they start")
        return member

    async def _compare(self, member: Provisioned, model: Model, *, is_restarted: bool) -> list[str]:
        """What differs. Unless that is nothing, the member is discarded."""
        try:
            problem = await _problem_of(member, is_restarted or bool(model.obstacle))
            is_dumped = model.data and not is_restarted
            data = await in_thread(data_digests, member.machine) if is_dumped else model.data
        except BaseException:
            self._provisioner.discard(member.machine, may_recycle=False)
            raise
        if is_restarted and model.restarted is None:
            model.restarted = problem
        expected = model.restarted if is_restarted else model.problem
        differences = _differences(problem, expected or {})
        differences += (f"the data of {name}" for name in _differences(data, model.data))
        if differences:
            self._provisioner.discard(member.machine)
        return differences

    def _drop_passed(self, series: _Series, size: int) -> None:
        passed = min(series.newest.values()) if len(series.newest) == size else -1
        self._drop(series, passed.__ge__)
        series.loaded = {id_: start for id_, start in series.loaded.items() if id_ > passed}

    def _drop(self, series: _Series, is_unwanted: Callable[[int], bool]) -> None:
        for key in [key for key, n in series.waiting.items() if is_unwanted(key[0]) and not n]:
            del series.waiting[key]
            series.models.pop(key, None)
            self._snapshots.discard(key)

    def _forget(self, evicted: list[tuple[Hashable, _Series]]) -> None:
        for _, series in evicted:
            for key in series.waiting:
                self._snapshots.discard(key)

    def close(self) -> None:
        self._forget(self._series.clear())

    async def _set_up(
        self, spec: LaunchSpec, spare: MachineFuture | None
    ) -> tuple[StartState, Model | None]:
        """With no model, the snapshot holds all of the start."""
        machine, outputs = first = await self._provisioner.provision(spec, spare)
        try:
            guest, obstacle, jobs = machine.client.state, "", None
            if not machine.spec.keeps_processes:
                if guest.driver:
                    obstacle = "the env's driver has state of its own"
                elif not await self._has_clean_kernel_state(machine):
                    obstacle = "the set-up changes mounts, sysctls, addresses or System V IPC"
            if machine.spec.keeps_processes or not (obstacle or guest.services):
                frame = await machine.read_frame()
                with suppress(SnapshotError):  # It has left processes running.
                    return StartState(await machine.capture_last(False), outputs, frame), None
            try:
                jobs = None if obstacle else await restart_of_jobs(machine)
            except ValueError as error:
                obstacle = f"{error}. Make that job one of the task's services"
            model = Model(await _problem_of(first, bool(obstacle)), obstacle, jobs)
            if guest.layout.sidecars:
                await self._inspect_data(first, model, spec._replace(seed=0))
            return StartState(
                None if obstacle else await machine.capture_last(True), outputs
            ), model
        finally:
            self._provisioner.discard(machine)

    async def _inspect_data(self, first: Provisioned, model: Model, unseeded: LaunchSpec) -> None:
        """Let members run the set-up only if their sidecars' data can be compared, and there is
        some memory that a restart could lose."""
        if self._has_same_data.get(unseeded) or self._unrepeatable.get(unseeded):
            return
        guest = first.machine.client.state
        databases = {each.name for each in guest.layout.sidecars if each.storage.initializer}
        if model.obstacle or model.jobs or {each.name for each in guest.services} - databases:
            model.data = await in_thread(data_digests, first.machine)
        if not model.obstacle and (databases | await _saving(first, model)) - model.data.keys():
            self._unrepeatable.put(unseeded, True)

    async def _has_clean_kernel_state(self, machine: Machine) -> bool:
        spec, provisioner = machine.spec, self._provisioner

        async def inspect_clean() -> bytes:
            clean, _ = await provisioner.provision(LaunchSpec(spec, needs_shell=False))
            try:
                self._clean_states.put(spec, listing := await kernel_state(clean))
            finally:
                provisioner.discard(clean)
            return listing

        expected = self._clean_states.get(spec) or await self._inspecting.run(
            spec, inspect_clean, provisioner.jobs
        )
        return await kernel_state(machine) == expected


async def _problem_of(start: Provisioned, without_services_files: bool) -> _Problem:
    files = await in_thread(changed_files, start.machine, without_services_files)
    suffix = start.outputs.get(INSTRUCTION_SUFFIX)
    kept = {path: ascii(tuple(file)) for path, file in files.items() if not is_runtime_file(path)}
    return {**kept, "the instruction": ascii(suffix and suffix.data)}


async def _saving(start: Provisioned, model: Model) -> set[str]:
    """The sidecars that write something as they stop."""
    await start.machine.stop_sidecars()
    changed = _differences(await _problem_of(start, False), model.problem)
    names = {each.name for each in start.machine.client.state.layout.sidecars}
    return names & {path.partition(":")[0] for path in changed}


def _differences(one: _Problem, other: _Problem) -> list[str]:
    return sorted({name for name, _ in one.items() ^ other.items()})


def _unequal(differences: list[str], cause: str) -> TaskError:
    return TaskError(
        f"The members of a group start differently, in {', '.join(differences[:5])}. The start "
        f"does not follow from the seed, and on the namespace backend {cause}."
    )
