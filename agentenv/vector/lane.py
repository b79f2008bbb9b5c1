"""One env's succession of episodes: which comes next, and the spare that is made ready for it."""

from concurrent.futures import Future

from agentenv.backends.base import Machine
from agentenv.sandbox.recipe import Recipe
from agentenv.sandbox.supply import Order, Supply
from agentenv.tasks.examination import Examination
from agentenv.tasks.task import Task
from agentenv.vector.planner import Plan, Planner
from agentenv.vector.seeds import Seeds


class Lane:
    def __init__(self, planner: Planner, supply: Supply) -> None:
        self._planner = planner
        self._supply = supply
        self.seeds = Seeds.random()
        self._dictated_in_a_row = 0
        self._foreseen: Plan | None = None
        self._spare: Order | None = None

        self.plan = planner.blank
        self.machine: Machine | None = None
        self.incoming: Order | None = None
        self.examination: Future[Examination] | None = None

    @property
    def instruction(self) -> str:
        return self.plan.course.task.instruction + (self.machine.briefing if self.machine else "")

    def warm_up(self) -> None:
        """Before the first episode."""
        if not self.plan.recipe.preparation:  # No task may want this one.
            self._warm(self.plan.recipe.bare)

    def cool_down(self) -> None:
        """Give up the spare, and the plan that it was for."""
        spare, self._spare, self._foreseen = self._spare, None, None
        if spare:
            self._supply.cancel(spare)

    def reseed(self, seeds: Seeds) -> None:
        if seeds != self.seeds:
            self.seeds, self._foreseen = seeds, None

    def begin(self, seed: int | None = None, task: Task | None = None) -> Order:
        """Move on to the next episode, and order its machine. A given seed is that episode's."""
        # One chosen seed is how a run starts. A chosen task is a sign of more to come.
        weight = 2 if task else seed is not None
        self._dictated_in_a_row = weight and self._dictated_in_a_row + weight
        foreseen, self._foreseen = None if weight else self._foreseen, None
        self.plan = foreseen or self._planner.plan(
            self.seeds.upcoming if seed is None else seed, task
        )
        self.seeds = self.seeds.after(seed)

        spare, self._spare = self._spare, None
        if self.plan.problem:
            order = Order(self.plan.recipe, Future())
            order.machine.set_exception(self.plan.problem)
            self._spare = spare
        else:
            order = self._supply.order(self.plan.recipe, spare)
        self.vacate(order)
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
        self._foreseen = self._planner.plan(self.seeds.upcoming)
        if not self._foreseen.problem:
            self._warm(self._foreseen.recipe)

    def _warm(self, recipe: Recipe) -> None:
        if self._planner.options.warm_spares:
            self._spare = self._supply.order(recipe, self._spare, ahead=True)

    def vacate(self, successor: Order | None = None) -> None:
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
            supply.discard(machine, successor)

    def end_examination(self) -> None:
        job, self.examination = self.examination, None
        if job:
            _discard_examined(self._supply, job, self.machine)


def _discard_examined(supply: Supply, job: Future[Examination], unless: Machine | None) -> None:
    if not job.cancelled() and not job.exception() and job.result().machine is not unless:
        supply.discard(job.result().machine)
