"""Runs an engine's episodes on this host. Each slow part is a job that posts an event."""

import dataclasses
import functools
import math
import os
import resource
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

from agentenv._core import Batch, SlotState, SlotTable, channel
from agentenv._core.channel import Reply
from agentenv._core.jobs import Priority
from agentenv._core.results import StepFailedError, describe_fault, milliseconds
from agentenv._host.scheduler import PRIORITY
from agentenv._host.threads import Future
from agentenv.engine.executor import Revival
from agentenv.engine.family_buffer import FamilyBuffer
from agentenv.engine.info_buffer import ONGOING, StepResult
from agentenv.engine.observation_buffer import ObservationBuffer
from agentenv.engine.options import EnvOptions
from agentenv.engine.randomization import FIRST_OUTPUT
from agentenv.engine.request import EpisodeRequest
from agentenv.engine.resolver import TaskResolver
from agentenv.engine.saving.local import (
    LocalCaptures,
    frame_of,
    read_start,
    revived_episode,
)
from agentenv.engine.slot import EnvSlot
from agentenv.errors import MachineError, SnapshotError, TaskError, UsageError, host_errors
from agentenv.machines.base import Machine
from agentenv.machines.provisioning.admission import Admission
from agentenv.machines.provisioning.launch_spec import INSTRUCTION_SUFFIX, Group, LaunchSpec
from agentenv.machines.provisioning.provisioner import Provisioner
from agentenv.sandbox.base import EpisodeSandbox
from agentenv.sandbox.saving.items import Incoming, Item
from agentenv.tasks.episode import Episode, EpisodeSpec
from agentenv.tasks.grading.callables import RewardRunner
from agentenv.tasks.grading.grader import Grader
from agentenv.tasks.task import conventions_of

_Result = TypeVar("_Result")

DESCRIPTORS_PER_ENV = 16

_NO_LIMIT = 1 << 62

# A spare gives way to quick steps for at most this share of its env's last episode, and this long.
_DEFERRED_SHARE, _LONGEST_DEFERRAL = 0.25, 1


def allow_envs(count: int) -> None:
    """Raise the soft limit on descriptors, often 1,024, if that many more envs would reach it."""
    wanted = 512 + DESCRIPTORS_PER_ENV * count
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ample = min(max(wanted, 65536), hard)
    with host_errors("make the env"):
        is_short = soft < wanted or (
            soft < ample and soft < wanted + len(os.listdir("/proc/self/fd"))
        )
    if is_short:
        resource.setrlimit(resource.RLIMIT_NOFILE, (ample, hard))


class _Checkpoint(NamedTuple):
    episode: Episode
    launch: LaunchSpec  # of its clones
    frame: bytes
    observation: Any
    has_submitted: bool


class _EpisodeClock(NamedTuple):
    table: SlotTable
    env_id: int
    episode: Episode

    def seconds_left(self) -> float:
        table, env_id, episode = self
        limit = episode.current.limits.episode_timeout
        if not limit or not episode.machine or table.state(env_id) is SlotState.DONE:
            return math.inf
        return limit - (table.age_ms(env_id) - episode.step_began_ms) / 1000

    def excuse(self, ms: int) -> None:
        """Commands that ran side by side have waited for the same time."""
        table, env_id, episode = self
        if episode.machine:
            table.postpone(env_id, max(min(ms, table.age_ms(env_id) - episode.age_ms), 0))
            episode.age_ms = table.age_ms(env_id)


class LocalExecutor:
    """See `Executor`. A machine's channel belongs to the batch, or else to one job."""

    def __init__(
        self, slots: list[EnvSlot], options: EnvOptions, like: "LocalExecutor | None"
    ) -> None:
        allow_envs(len(slots))
        self._slots = slots
        self.resolver: TaskResolver = like.resolver if like else TaskResolver(options)
        self.rewards: RewardRunner = like.rewards if like else RewardRunner(options.reward_workers)
        self._resolvers = [self.resolver] * len(slots)
        machine_spec = self.resolver.blank.launch.machine
        self.backend = machine_spec.backend
        with host_errors("make the env"), ExitStack() as undo:
            self.table = Batch(
                len(slots),
                row_bytes=options.max_observation_bytes,
                output_limit=options.output_limit,
                decode=options.obs_type == "text",
                has_driver=bool(options.family.driver),
                grace_ms=milliseconds(channel.GRACE_SECONDS),
            )
            undo.callback(self.table.close)
            is_plain = options.hooks.is_terminal
            self.buffer = (
                ObservationBuffer(self.table)
                if is_plain
                else FamilyBuffer(self.table, options.family)
            )
            self._provisioner = provisioner = Provisioner(self)
            undo.callback(provisioner.close)
            self.grader = Grader(provisioner, self.rewards, self.table.post_call)
            provisioner.jobs.submit(provisioner.launcher_for, machine_spec).result()
            undo.pop_all()

    def close(self) -> None:
        self.table.close()
        self._provisioner.close()
        for slot in self._slots:  # They may hold snapshots.
            slot.episode = slot.clone = None
            slot.spares.clear()
        self._resolvers = []
        self.__dict__.pop("resolver", None)

    def set_options(self, options: EnvOptions, env_ids: Iterable[int]) -> None:
        """For these envs' episodes to come."""
        self.table.check_usable()
        resolver = TaskResolver(options, self.resolver)
        for env_id in env_ids:
            self._resolvers[env_id] = resolver
            self.drop_spare(env_id)

    def limit_steps(self, env_id: int, count: int) -> None:
        spec = (episode := self.episode(env_id)).spec
        if "max_episode_steps" in {*self._resolvers[env_id].options.limits, *spec.task.limits}:
            count = min(count, spec.limits.max_episode_steps or _NO_LIMIT)
        limits = dataclasses.replace(spec.limits, max_episode_steps=count)
        episode.spec = spec._replace(limits=limits)
        self._set_step_limit(env_id, episode.spec)

    def warm_up(self) -> None:
        """Before the first episodes. A preparation is left until a task is known to want it."""
        for env_id in () if self.resolver.blank.launch.prepare else range(len(self._slots)):
            self.prefetch(env_id, None)

    def start(self, env_id: int, request: EpisodeRequest, episode_id: str) -> None:
        self.drop(env_id)
        slot = self._slots[env_id]
        if (spare := slot.spares.first_usable()) and spare.request == request:
            slot.episode = spare
        else:
            slot.episode = self._new_episode(env_id, request, spare)
        slot.spares.clear()
        slot.episode.id = episode_id
        slot.episode.future.on_done = functools.partial(self.table.post, env_id)
        slot.episode.future.acquire()

    def _new_episode(self, env_id: int, request: EpisodeRequest, spare: Episode | None) -> Episode:
        resolver, jobs = self._resolvers[env_id], self._provisioner.jobs
        episode = Episode(request, resolver.blank)

        async def resolve() -> LaunchSpec:
            try:
                episode.spec = await resolver.resolve(request, jobs)
            except BaseException:
                episode.spec = resolver.unresolved(request)
                raise
            await jobs.scheduler.service(Admission).episode()
            return episode.spec.launch

        episode.future = self._provisioner.future(resolve, spare.future if spare else None)
        return episode

    def prefetch(self, env_id: int, request: EpisodeRequest | None) -> None:
        self.drop_spare(env_id)
        slot = self._slots[env_id]
        if slot.episode and conventions_of(slot.episode.spec.task).repository:
            # For minutes a spare would double its memory, to save a moment.
            if request:
                self.fetch_images(env_id, request)
            return
        if request:
            spare = self._new_episode(env_id, request, None)
        else:
            spec = slot.episode.spec if slot.episode else self._resolvers[env_id].blank
            spare = Episode(None, spec)
            spare.future = self._provisioner.future(spec.launch.clean)
        if slot.episode:
            before, slot.prefetched_at = slot.prefetched_at, time.monotonic()
            seconds = (slot.prefetched_at - before) * _DEFERRED_SHARE
            spare.future.defer(self.table.steps.sum, min(seconds, _LONGEST_DEFERRAL))
        slot.spares.add(spare)

    def fetch_images(self, env_id: int, request: EpisodeRequest) -> None:
        resolver, provisioner = self._resolvers[env_id], self._provisioner

        async def fetch() -> None:
            PRIORITY.set(Priority(is_urgent=False))
            await provisioner.launcher_for(
                (await resolver.resolve(request, provisioner.jobs)).launch.machine
            )

        # Where tasks have no images, reading the next one early would be wasted work.
        if (request.task or self.episode(env_id).spec.task).image:
            provisioner.jobs.submit(fetch)  # If that fails, the episode's start says why.

    def drop_spare(self, env_id: int) -> None:
        self._slots[env_id].spares.release()

    def drop(self, env_id: int) -> None:
        self.table.detach(env_id)
        self._drop_clone(slot := self._slots[env_id])
        if slot.episode:
            slot.episode.release()
            slot.episode = None

    def _drop_clone(self, slot: EnvSlot) -> None:
        if slot.clone and slot.clone is not slot.episode:
            slot.clone.release()
        slot.clone = None

    def episode(self, env_id: int) -> Episode:
        if not (episode := self._slots[env_id].episode):
            self.table.check_usable()  # Another thread has closed it.
        assert episode
        return episode

    def start_error(self, env_id: int) -> BaseException | None:
        return self.episode(env_id).start_error

    def sandbox(self, env_id: int) -> EpisodeSandbox:
        if not (episode := self.episode(env_id)).machine:
            raise UsageError(f"The episode of env {env_id} has no machine, after a fault or a load")
        return EpisodeSandbox(
            episode.future, _EpisodeClock(self.table, env_id, episode), episode.id
        )

    def collect(self, env_id: int) -> StepResult | None:
        episode, state = self.episode(env_id), self.table.state(env_id)
        if state is SlotState.RESETTING:
            return self._collect_start(env_id, episode)
        if state is SlotState.STEPPING:
            result = self._collect_step(env_id, episode)
        else:
            result = self._collect_grade(env_id, episode)
        if result and result.failure_reason in ("machine_fault", "setup_fault"):
            self.table.detach(env_id)
            self.buffer.fail(env_id)
            episode.release()
        return result

    def _collect_start(self, env_id: int, episode: Episode) -> StepResult | None:
        if not episode.future.done:
            return None
        first_output = b""
        if not episode.future.error:
            spec, outputs = episode.spec, episode.future.result().outputs
            if (suffix := outputs.get(INSTRUCTION_SUFFIX)) and not suffix.failed:
                episode.spec = spec._replace(instruction=spec.task.instruction + suffix.text)
            first_output = outputs[FIRST_OUTPUT].data if FIRST_OUTPUT in outputs else b""
        self._begin(env_id, episode, first_output)
        return ONGOING

    def _begin(self, env_id: int, episode: Episode, output: bytes) -> None:
        spec, episode.began = episode.spec, time.monotonic()
        if machine := episode.future.machine:
            machine.episode_id = episode.id
        self._attach(env_id, episode)
        self._set_time_limits(env_id, episode)
        self._set_step_limit(env_id, spec)
        self.buffer.set_info(env_id, task=spec.task.name, seed=spec.seed)
        self.buffer.begin(env_id, spec.instruction, machine, output)

    def _set_step_limit(self, env_id: int, spec: EpisodeSpec) -> None:
        limit = min(spec.limits.max_episode_steps or _NO_LIMIT, _NO_LIMIT)
        self.table.step_limits[env_id] = 0 if spec.task.dense else limit

    def _set_time_limits(self, env_id: int, episode: Episode) -> None:
        """Each of a task's steps has its own."""
        limits = episode.current.limits
        allowed = milliseconds(limits.episode_timeout) if limits.episode_timeout else _NO_LIMIT
        self.table.time_limits_ms[env_id] = episode.step_began_ms + allowed
        self.table.step_timeouts_ms[env_id] = milliseconds(limits.step_timeout)

    def _collect_step(self, env_id: int, episode: Episode) -> StepResult | None:
        batch = self.table
        if not (unusual := batch.unusual_reply(env_id)):
            return None
        errno, reply = unusual[0], Reply(unusual[1])
        if error := episode.start_error:  # A start has no flag to say so, but a step has.
            return StepResult.failed_start(error)
        if errno:
            if not (episode.machine and episode.machine.exhaustion()):
                return StepResult.fault("machine_fault", describe_fault(errno).capitalize())
            episode.machine.process.kill()  # Its channel is useless.
        elif reply.failed and not episode.damage:  # as once the policy has deleted its shell
            episode.damage = f"The machine could not {self.buffer.text(env_id):.400}"
        if errno or reply.failed:
            self.buffer.fail(env_id)
        else:
            self.buffer.annotate(env_id, reply)

        spec, steps = episode.spec, int(batch.steps[env_id])
        if reply.submitted or errno or reply.failed:
            limit = ""
        elif batch.is_out_of_time(env_id):
            limit = "time_limit"
        elif steps >= (spec.limits.max_episode_steps or _NO_LIMIT):
            limit = "step_limit"
        elif spec.task.dense:
            limit = None
        else:
            return ONGOING

        if episode.steps != steps or not episode.grading:
            episode.observation = self.buffer.text(env_id) if spec.task.reward else ""
            episode.age_ms = batch.age_ms(env_id)
            episode.grading, episode.limit, episode.steps = Future(), limit, steps
        episode.grading.on_done = functools.partial(batch.post, env_id)
        batch.detach(env_id)
        episode.future.use(functools.partial(self.grader.grade, episode), episode.grading)
        batch.transition(env_id, SlotState.GRADING)
        return self._collect_grade(env_id, episode)

    def _collect_grade(self, env_id: int, episode: Episode) -> StepResult | None:
        if not (episode.grading and episode.grading.done):
            return None
        if error := episode.grading.error:
            return StepResult.fault("verifier_fault", f"Grading failed: {error!r}")
        self.table.set_age_ms(env_id, episode.age_ms)  # Grading is not the policy's time.
        if not (result := StepResult.graded(episode.grading.result(), episode.limit)).is_last:
            self._attach(env_id, episode)
        if result.instruction is not None:
            episode.step_began_ms = episode.age_ms
            self._set_time_limits(env_id, episode)
            self.buffer.announce(env_id, result.instruction)
        return result

    def _attach(self, env_id: int, episode: Episode) -> None:
        """After a job, whose machine may have a new channel, or none."""
        if (machine := episode.future.machine) and machine.channel.fd >= 0:
            self.table.attach(env_id, machine.channel.fd, machine.shares_memory)

    def run_job(self, env_id: int, job: Callable[[Machine], Awaitable[_Result]]) -> _Result:
        """Lend the machine of an env that waits for an action, and wait for the job."""
        return self._run_jobs({env_id: job})[env_id].result()

    def _run_jobs(
        self, jobs: Mapping[int, Callable[[Machine], Awaitable[_Result]]]
    ) -> dict[int, Future[_Result]]:
        futures: dict[int, Future[_Result]] = {}
        try:
            for env_id, job in jobs.items():
                self.table.detach(env_id)
                futures[env_id] = self.episode(env_id).future.use(job)
            for future in futures.values():
                future.wait()
        finally:  # After an interrupt too, since a job has the channel until it ends.
            for env_id, future in futures.items():
                future.wait()
                self._attach(env_id, self.episode(env_id))
        return futures

    def checkpoint(self, env_id: int, drop_processes: bool) -> _Checkpoint:
        episode = self.episode(env_id)

        async def capture(machine: Machine) -> tuple[LaunchSpec, bytes]:
            await episode.read_clock(machine)
            state = await machine.capture_for_forks(drop_processes)
            network = episode.spec.launch.network
            return LaunchSpec(machine.spec, state, network), await machine.read_frame()

        launch, frame = self.run_job(env_id, capture)
        has_submitted = bool(episode.machine and episode.machine.streams.has_seen_submission)
        return _Checkpoint(episode.copy(), launch, frame, self.buffer.save(env_id), has_submitted)

    def clone(self, checkpoint: _Checkpoint, episode_ids: Mapping[int, str]) -> None:
        try:
            self.drop_clones(episode_ids)
            clones = []
            for env_id, episode_id in episode_ids.items():
                clones.append(clone := checkpoint.episode.copy())
                clone.id, clone.future = episode_id, self._provisioner.future(checkpoint.launch)
                self._slots[env_id].clone = clone
                clone.future.acquire()
            for clone in clones:
                clone.future.result()
        except BaseException:
            self.drop_clones(episode_ids)
            raise

    def drop_clones(self, env_ids: Iterable[int]) -> None:
        for env_id in env_ids:
            self._drop_clone(self._slots[env_id])

    def adopt_clone(self, env_id: int, checkpoint: _Checkpoint) -> None:
        self.table.detach(env_id)
        if (slot := self._slots[env_id]).episode:
            slot.episode.release()
        slot.episode, slot.clone = slot.clone, None
        if machine := (episode := self.episode(env_id)).machine:
            machine.streams.has_seen_submission = checkpoint.has_submitted
            if machine.framebuffer:
                machine.framebuffer.show(checkpoint.frame)
        self._begin(env_id, episode, b"")
        if checkpoint.observation:
            self.buffer.load(env_id, checkpoint.observation)

    def capture(self, env_ids: Sequence[int], groups: Sequence[Group]) -> LocalCaptures:
        captures, provisioner, jobs = LocalCaptures(), self._provisioner, {}
        for env_id in env_ids:
            facts, steps = {"observation": self.buffer.save(env_id)}, int(self.table.steps[env_id])
            if self.table.state(env_id) is SlotState.DONE:
                captures.items[env_id] = Item(facts)
            else:
                episode = self.episode(env_id)
                jobs[env_id] = functools.partial(captures.of_episode, episode, steps, facts)
        for env_id, future in self._run_jobs(jobs).items():
            try:
                captures.items[env_id] = future.result()
            except (MachineError, SnapshotError) as error:
                captures.errors[env_id] = error
        for group in groups:
            if start := provisioner.jobs.submit(provisioner.groups.start_of, group).result():
                with suppress(SnapshotError), host_errors("save a group's start"):
                    captures.items[group] = captures.of_start(start)
        return captures

    def revive(
        self, revivals: Mapping[int, Revival], starts: Mapping[Group, Item], incoming: Incoming
    ) -> dict[int, Any]:
        try:
            self.drop_clones(revivals)
            return self._revive(revivals, starts, incoming)
        except BaseException:
            self.drop_clones(revivals)
            raise

    def _revive(
        self, revivals: Mapping[int, Revival], starts: Mapping[Group, Item], incoming: Incoming
    ) -> dict[int, Any]:
        provisioner, clones, revived = self._provisioner, {}, dict[int, Any]()
        with host_errors("load the episodes"):
            for env_id, revival in revivals.items():
                clone = revived_episode(revival, self._resolvers[env_id], provisioner, incoming)
                self._slots[env_id].clone = clones[env_id] = clone
                clone.release() if revival.checkpoint.is_over else clone.future.acquire()
            for env_id, clone in clones.items():
                *_, item, is_over = revivals[env_id].checkpoint
                try:
                    if not is_over:
                        clone.future.result()
                except (StepFailedError, TaskError) as error:
                    if not clone.future.spec:  # It never got as far as a machine.
                        raise
                    revived[env_id] = error
                    continue
                seen = item.facts.get("observation"), item.facts.get("has_submitted", False)
                revived[env_id] = _Checkpoint(
                    clone, clone.spec.launch, frame_of(item, incoming), *seen
                )
            members = [group for each, _ in revivals.values() if (group := each.request.group)]
            loaded = {group: read_start(item, incoming) for group, item in starts.items()}
            provisioner.jobs.submit(provisioner.groups.rewind, members, loaded).result()
        for env_id in revivals:
            self.drop_spare(env_id)
        return revived
