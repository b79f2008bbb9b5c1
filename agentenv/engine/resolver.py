"""Turns seeds into tasks, and tasks into all that an env needs to run them."""

import dataclasses
from collections.abc import Hashable

from agentenv._host.config import StrPath
from agentenv._host.frozen import Frozen
from agentenv._host.lru import LruCache
from agentenv._host.network_rules import Rules
from agentenv._host.scheduler import JobGroup, in_thread
from agentenv._host.single_flight import SingleFlight
from agentenv._host.storage import fingerprint
from agentenv.engine.options import EnvOptions
from agentenv.engine.randomization import FirstObservation
from agentenv.engine.request import EpisodeRequest
from agentenv.engine.seeds import task_index
from agentenv.machines.base import MachineSpec
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.sandbox.source import find_source
from agentenv.tasks.digest import digest_of, known_digest
from agentenv.tasks.episode import EpisodeSpec
from agentenv.tasks.grading.verifier import Verifier
from agentenv.tasks.services import containers_of, sidecar_images
from agentenv.tasks.start import clean_start_of, launch_spec_for, verifier_launch_spec_for
from agentenv.tasks.task import Task, conventions_of, next_steps

_KEPT_TASKS, _KEPT_IMAGES = 1024, 1 << 14


async def _key_of(task: Task) -> Hashable:
    digest = known_digest(task) or await in_thread(digest_of, task, may_abandon=True)
    # Callables of one name can differ. The resolved spec holds this one, so its id stays its own.
    return digest, id(task.reward)


class TaskResolver:
    """Making one may build the env's own image. One that is `like` another reuses that."""

    def __init__(self, options: EnvOptions, like: "TaskResolver | None" = None) -> None:
        self.options = options
        self.source: LaunchSpec
        if like and like.options.vm == options.vm:
            self.source = like.source
        else:
            self.source = find_source(options.vm, options.security_policy.network)
        self._resolved: LruCache[Hashable, EpisodeSpec] = LruCache(_KEPT_TASKS)
        self._resolving: SingleFlight[EpisodeSpec] = SingleFlight(keeps_failures=False)
        self._sources: LruCache[Hashable, LaunchSpec] = LruCache(_KEPT_IMAGES)
        self._building: SingleFlight[LaunchSpec] = SingleFlight()

        blank = options.family.adapt(Task(""))
        network = options.security_policy.network_for(blank)
        self.blank = self._spec(blank, self.source._replace(network=network), None)

    async def resolve(
        self, request: EpisodeRequest, jobs: JobGroup, saved: MachineSpec | None = None
    ) -> EpisodeSpec:
        """This may read a task's file, and pull or build its image, as one of `jobs`.

        A `saved` episode keeps its machine's images, which a build might not give again.
        """
        seed, task, group = request
        index = task_index(seed, len(self.options.tasks))
        key = await _key_of(task) if task else index, saved

        async def resolve_task() -> EpisodeSpec:
            adapted = await in_thread(self._load, task, index, may_abandon=True)
            specs = [await self._resolve(t, jobs, saved) for t in (adapted, *next_steps(adapted))]
            spec = specs[0]._replace(next_steps=tuple(specs[1:]))
            self._resolved.put(key, spec)
            return spec

        spec = self._resolved.get(key) or await self._resolving.run(key, resolve_task, jobs)
        task, launch = spec.task, spec.launch
        if task.setup or self.options.variation:  # Otherwise any seed's machine will do.
            launch = launch._replace(seed=seed)
        if group and group.size > 1 and self._shares_start(spec):
            launch = launch._replace(group=group)
        return spec._replace(launch=launch, seed=seed)

    async def _resolve(self, task: Task, jobs: JobGroup, saved: MachineSpec | None) -> EpisodeSpec:
        network, separate = self.options.security_policy.network_for(task), None
        if saved and not (self.source.snapshot and not task.image):
            played = LaunchSpec(saved, network=network)
        else:
            played = await self._source(task, task.image, network, jobs, sidecar_images(task))
        if task.verify_image:
            separate = await self._source(task, task.verify_image, network, jobs, Frozen())
        if task.files or containers_of(task):
            return await in_thread(self._spec, task, played, separate, may_abandon=True)
        return self._spec(task, played, separate)

    def _shares_start(self, spec: EpisodeSpec) -> bool:
        """Whether starts could differ."""
        task, family = spec.task, self.options.family
        return bool(
            task.setup
            or task.services
            or containers_of(task)
            or family.first_action
            or family.driver
        )

    def unresolved(self, request: EpisodeRequest) -> EpisodeSpec:
        """A stand-in that only names the task."""
        name = request.task_name(self.options.tasks)
        return self.blank._replace(task=Task("", name=name), seed=request.seed)

    def _load(self, task: Task | None, index: int) -> Task:
        task = task or self.options.tasks[index]
        self.options.check_task(task)
        return self.options.family.adapt(task)

    async def _source(
        self,
        task: Task,
        image: StrPath | None,
        network: Rules,
        jobs: JobGroup,
        sidecars: Frozen[str],
    ) -> LaunchSpec:
        repository = conventions_of(task).repository
        scripts = repository.preparation if repository else ()
        vm = dataclasses.replace(self.options.vm_for(task, image), sidecars=sidecars)
        if vm == self.options.vm and not scripts:
            return self.source._replace(network=network)
        key = vm, network.build, fingerprint(*scripts)
        vm = dataclasses.replace(vm, backend=self.source.machine.backend)

        async def build() -> LaunchSpec:
            own = self.source.machine
            source = await in_thread(find_source, vm, network, None, scripts, own, may_abandon=True)
            self._sources.put(key, source)
            return source

        source = self._sources.get(key) or await self._building.run(key, build, jobs)
        return source._replace(network=network)

    def _spec(self, task: Task, played: LaunchSpec, separate: LaunchSpec | None) -> EpisodeSpec:
        options, family = self.options, self.options.family
        first = None
        if family.first_action or options.variation:
            first = FirstObservation(
                options.hooks, options.variation, options.output_limit, task.setup_timeout
            )
        launch = launch_spec_for(
            task, played, options.security_policy.read_only, family.driver, first
        )
        if conventions_of(task).containers and task.verify_image and task.tests:
            # A Harbor verifier with no image of its own gets a new start of all the containers.
            bare = dataclasses.replace(task, setup="", files={})
            separate = clean_start_of(task, launch_spec_for(bare, played, (), "", None))
        elif separate:
            separate = verifier_launch_spec_for(task, separate)
        elif task.artifacts:
            separate = clean_start_of(task, launch)
        verifier = Verifier(task, played, separate)
        return EpisodeSpec(task, launch, verifier, options.limits_for(task), task.instruction)
