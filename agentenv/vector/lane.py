"""One env's succession of episodes: which comes next, and the spare that is made ready for it."""

import secrets
from concurrent.futures import Future

from agentenv.backends.base import Machine
from agentenv.sandbox.recipe import Recipe
from agentenv.sandbox.supply import Order, Supply
from agentenv.tasks.examination import Examination
from agentenv.tasks.task import Task
from agentenv.vector.planner import Plan, Planner, scramble

# Seeds reach bash, whose arithmetic is signed. Those that we draw leave it room to multiply.
MAX_SEED = (1 << 63) - 1
_DRAWN_SEED_BITS = 31


class Lane:
    def __init__(self, planner: Planner, supply: Supply) -> None:
        self._planner = planner
        self._supply = supply
        self._root_seed = secrets.randbits(63)
        self._episodes = 0
        self._dictated_in_a_row = 0
        self._foreseen: Plan | None = None
        self._spare: Order | None = None

        self.plan = planner.blank
        self.machine: Machine | None = None
        self.incoming: Order | None = None
        self.examination: Future[Examination] | None = None
        if not self.plan.recipe.preparation:  # No task may want this one.
            self._warm(self.plan.recipe.bare)

    def _next_seed(self) -> int:
        return scramble(scramble(self._root_seed) + self._episodes) >> 64 - _DRAWN_SEED_BITS

    def reseed(self, seed: int) -> None:
        self._root_seed, self._episodes, self._foreseen = seed, 0, None

    def begin(self, seed: int | None = None, task: Task | None = None) -> Order:
        """Move on to the next episode, and order its machine. A given seed is that episode's."""
        # One chosen seed is how a run starts. A chosen task is a sign of more to come.
        weight = 2 if task else seed is not None
        self._dictated_in_a_row = weight and self._dictated_in_a_row + weight
        if seed is not None:
            self.reseed(seed)
        foreseen, self._foreseen = None if task else self._foreseen, None
        self.plan = foreseen or self._planner.plan(
            self._next_seed() if seed is None else seed, task
        )
        self._episodes += 1

        spare, self._spare = self._spare, None
        if self.plan.problem:
            order = Order(self.plan.recipe, Future())
            order.machine.set_exception(self.plan.problem)
            self._spare = spare
        else:
            order = self._supply.order(self.plan.recipe, spare)
        self.vacate()
        self.incoming = order
        return order

    def prepare_next(self) -> None:
        """Warm a spare for the episode that comes next. If the trainer keeps choosing, that cannot
        be foreseen, and the spare is left bare."""
        if not self._planner.options.warm_spares:
            return
        if self._dictated_in_a_row > 1:
            self._warm(self.plan.recipe.bare)
            return
        self._foreseen = self._planner.plan(self._next_seed())
        if not self._foreseen.problem:
            self._warm(self._foreseen.recipe)

    def _warm(self, recipe: Recipe) -> None:
        if self._planner.options.warm_spares:
            self._spare = self._supply.order(recipe, self._spare)

    def vacate(self) -> None:
        """Give up the present machine, or the one on its way."""
        supply, machine, incoming, job = self._supply, self.machine, self.incoming, self.examination
        self.machine = self.incoming = self.examination = None
        if incoming:
            supply.cancel(incoming)
        if machine and job:  # A worker may be using its channel, which must stay open until then.
            machine.process.kill()
            job.add_done_callback(lambda _: _discard_examined(supply, job, None))
            job.add_done_callback(lambda _: supply.discard(machine))
        elif machine:
            supply.discard(machine)

    def end_examination(self) -> None:
        job, self.examination = self.examination, None
        if job:
            _discard_examined(self._supply, job, self.machine)


def _discard_examined(supply: Supply, job: Future[Examination], unless: Machine | None) -> None:
    if not job.cancelled() and not job.exception() and job.result().machine is not unless:
        supply.discard(job.result().machine)
