"""One env's succession of episodes: which comes next, and the spare that is made ready for it."""

import dataclasses
import secrets
from typing import NamedTuple

from agentenv.backends.base import Machine
from agentenv.sandbox.origin import Origin, find_origin
from agentenv.sandbox.supply import Order, Recipe, Supply
from agentenv.tasks.task import Task
from agentenv.vector.options import EnvOptions

# Seeds reach bash, whose arithmetic is signed. Those that we draw leave it room to multiply.
MAX_SEED = (1 << 63) - 1
_DRAWN_SEED_BITS = 31


def _scramble(number: int) -> int:
    """SplitMix64's output function. Unlike NumPy's generators, it can never change."""
    number = (number + 0x9E3779B97F4A7C15) % (1 << 64)
    number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9 % (1 << 64)
    number = (number ^ number >> 27) * 0x94D049BB133111EB % (1 << 64)
    return number ^ number >> 31


class Plan(NamedTuple):
    task: Task
    seed: int


class Planner:
    """Turns seeds into tasks, and tasks into recipes."""

    def __init__(self, options: EnvOptions) -> None:
        self.options = options
        self.origin = find_origin(options.vm)
        self._origins: dict[str | None, Origin] = {None: self.origin, options.vm.image: self.origin}
        for image in {task.image for task in options.tasks}:
            self._origin_for(image)

    def _origin_for(self, image: str | None) -> Origin:
        if image not in self._origins:
            vm = dataclasses.replace(self.options.vm, image=image, rootfs=None, snapshot_path=None)
            origin = find_origin(dataclasses.replace(vm, backend=self.origin.spec.backend))
            same = origin.spec == self.origin.spec and not self.origin.state
            self._origins[image] = self.origin if same else origin
        return self._origins[image]

    def plan(self, seed: int, task: Task | None = None) -> Plan:
        tasks = self.options.tasks
        return Plan(task or tasks[_scramble(seed) % len(tasks)], seed)

    def recipe(self, plan: Plan) -> Recipe:
        task, origin = plan.task, self._origin_for(plan.task.image)
        if not task.setup:  # Then any seed's machine will do.
            return Recipe(origin, read_only=tuple(task.read_only))
        return Recipe(origin, task.setup, plan.seed, task.setup_timeout, tuple(task.read_only))


class Lane:
    def __init__(self, planner: Planner, supply: Supply) -> None:
        self._planner = planner
        self._supply = supply
        self._root_seed = secrets.randbits(63)
        self._episodes = 0
        self._dictated_in_a_row = 0
        self._spare: Order | None = None

        self.plan = planner.plan(self._root_seed)
        self.machine: Machine | None = None
        self.incoming: Order | None = None
        self.clean_next()

    def _next_seed(self) -> int:
        return _scramble(_scramble(self._root_seed) + self._episodes) >> 64 - _DRAWN_SEED_BITS

    def reseed(self, seed: int) -> None:
        self._root_seed, self._episodes = seed, 0

    def begin(self, seed: int | None = None, task: Task | None = None) -> Order:
        """Move on to the next episode, and order its machine. A given seed is that episode's."""
        self._dictated_in_a_row = 0 if seed is None and not task else self._dictated_in_a_row + 1
        if seed is not None:
            self.reseed(seed)
        self.plan = self._planner.plan(self._next_seed() if seed is None else seed, task)
        self._episodes += 1

        recipe = self._planner.recipe(self.plan)
        spare, self._spare = self._spare, None
        order = self._supply.order(recipe, spare)
        self.vacate()
        self.incoming = order
        return order

    def clean_next(self) -> None:
        """Warm a spare that any episode can use, because the next cannot be foreseen."""
        if self._planner.options.warm_spares:
            self._spare = self._supply.order(Recipe(self._planner.origin))

    def prepare_next(self) -> None:
        """Warm a spare for the episode that comes next, unless the trainer keeps choosing."""
        if not self._planner.options.warm_spares:
            return
        recipe = self._planner.recipe(self._planner.plan(self._next_seed()))
        if self._dictated_in_a_row > 1 and recipe.setup:
            self.clean_next()
        else:
            self._spare = self._supply.order(recipe)

    def vacate(self) -> None:
        """Give up the present machine, or the one on its way."""
        machine, incoming, self.machine, self.incoming = self.machine, self.incoming, None, None
        if machine:
            self._supply.discard(machine)
        if incoming:
            self._supply.cancel(incoming)
