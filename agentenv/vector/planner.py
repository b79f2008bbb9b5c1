"""Turns seeds into tasks, and tasks into all that an env needs to run them."""

import dataclasses
from typing import NamedTuple

from agentenv.config import StrPath, VmConfig
from agentenv.errors import AgentEnvError, RecentFailure
from agentenv.network.rules import Allowlist, Rules
from agentenv.sandbox.origin import Origin, find_origin
from agentenv.sandbox.recipe import Recipe
from agentenv.tasks.examination import Examiner
from agentenv.tasks.loading import name_at
from agentenv.tasks.start import Interface, recipe_for, verifier_recipe_for
from agentenv.tasks.task import Task
from agentenv.vector.chance import Variation
from agentenv.vector.options import EnvOptions, Limits
from agentenv.vector.seeds import task_index

_KEPT_COURSES = 1024
_KEPT_PREPARATIONS = 32  # Each holds a snapshot in memory.


class Course(NamedTuple):
    """A task as this env runs it."""

    task: Task
    recipe: Recipe
    examiner: Examiner
    limits: Limits
    original: Task  # before the family adapted it
    is_seeded: bool  # Otherwise any seed's machine will do.


class Plan(NamedTuple):
    course: Course
    seed: int
    problem: AgentEnvError | None = None  # why the task cannot start; `course` only names it

    @property
    def recipe(self) -> Recipe:
        recipe = self.course.recipe
        return recipe._replace(seed=self.seed) if self.course.is_seeded else recipe


class Planner:
    def __init__(self, options: EnvOptions) -> None:
        self.options = options
        self.origin = find_origin(options.vm, options.policy.network)
        self._origins: dict[tuple[VmConfig, Allowlist | None], Origin] = {}
        self._failures: dict[object, RecentFailure] = {}
        self._courses: dict[int, Course] = {}  # by the task's id, from the least recently used
        self._prepared: dict[int, Course] = {}  # likewise
        self.blank = Plan(self._new_course(Task("")), 0)

    def plan(self, seed: int, task: Task | None = None) -> Plan:
        """This may read a task's file, and pull or build its image."""
        tasks = self.options.tasks
        index = task_index(seed, len(tasks))
        try:
            task = task or tasks[index]
            return Plan(self._course(task), seed)
        except AgentEnvError as error:
            name = task.name if task else name_at(tasks, index)
            return Plan(self.blank.course._replace(task=Task("", name=name)), seed, error)

    def adopt(self, options: EnvOptions) -> None:
        """They must describe the same machine."""
        self.options = options
        self._courses.clear()
        self._prepared.clear()

    def _course(self, task: Task) -> Course:
        key = id(task)
        course = (
            self._courses.pop(key, None) or self._prepared.pop(key, None) or self._new_course(task)
        )
        kept, most = (
            (self._prepared, _KEPT_PREPARATIONS)
            if course.recipe.preparation
            else (self._courses, _KEPT_COURSES)
        )
        kept[key] = course
        if len(kept) > most:
            del kept[next(iter(kept))]
        return course

    def _new_course(self, original: Task) -> Course:
        options, family = self.options, self.options.family
        options.check_task(original)
        task = family.adapt(original)
        network = options.policy.network_for(task)
        origin, apart = self._origin(task, task.image, network), None
        if task.verify_image:
            apart = verifier_recipe_for(
                task, self._origin(task, task.verify_image, network), network
            )
        variation = Variation(options.variation, family) if options.variation else None
        interface = Interface(family.driver, family.first_action, options.output_limit, variation)
        recipe = recipe_for(task, origin, network, options.policy.read_only, interface)
        examiner, limits = Examiner(task, origin, network, apart), options.limits_for(task)
        return Course(task, recipe, examiner, limits, original, bool(task.setup or variation))

    def _origin(self, task: Task, image: StrPath | None, network: Rules) -> Origin:
        if (vm := self.options.vm_for(task, image)) == self.options.vm:
            return self.origin
        if (key := (vm, network.build)) not in self._origins:
            vm = dataclasses.replace(vm, backend=self.origin.spec.backend)
            with self._failures.setdefault(key, RecentFailure()):
                self._origins[key] = find_origin(vm, network)
        return self._origins[key]
