"""Plays a task on an untouched start, to tell the task's doing from the policy's."""

from collections.abc import AsyncIterator, Collection, Hashable
from contextlib import asynccontextmanager

from agentenv._core.results import StepFailedError
from agentenv._lru import LruCache
from agentenv._scheduler import in_thread
from agentenv._single_flight import SingleFlight
from agentenv.backends.base import Machine
from agentenv.errors import HostError, TaskError
from agentenv.provisioning.provisioner import Provisioner
from agentenv.tasks.episode import EpisodeSpec
from agentenv.tasks.grading.scores import Grade, grade_verdict
from agentenv.tasks.grading.verifier import NoForkError, Releases, Verdict, no_releases
from agentenv.tasks.start import begin_next_step
from agentenv.tasks.task import conventions_of

_KEPT = 4096
_LONG_REPORT_BYTES = 1 << 16
_LEAST_SOLUTION_SECONDS = 600


class Controls:
    """Each control is played only once an episode needs it, and its result is kept."""

    def __init__(self, provisioner: Provisioner) -> None:
        self._provisioner = provisioner
        self._idle_grades: LruCache[Hashable, Grade] = LruCache(_KEPT)
        self._releases: LruCache[Hashable, frozenset[str]] = LruCache(_KEPT)
        self._idling: SingleFlight[Grade] = SingleFlight(keeps_failures=False)
        self._solving: SingleFlight[frozenset[str]] = SingleFlight(keeps_failures=False)

    async def verify(
        self,
        spec: EpisodeSpec,
        step: int,
        machine: Machine,
        releases: Releases = no_releases,
        *,
        is_final: bool = True,
    ) -> tuple[Grade, Verdict | None]:
        """Run the verifier of the task's step. If it broke, the grade has an error."""
        current = spec.step(step)
        try:
            verdict = await current.verifier.run(
                self._provisioner, machine, spec.seed, releases, is_final=is_final
            )
        except NoForkError:
            raise
        except (TaskError, StepFailedError) as error:
            return Grade(error=f"{error}."), None
        is_whole = not conventions_of(spec.task).step_strategy
        arguments = current.task, verdict.reply, verdict.refusal, is_whole
        if verdict.reply.arg < _LONG_REPORT_BYTES:
            grade = grade_verdict(*arguments)
        else:
            grade = await in_thread(grade_verdict, *arguments, may_abandon=True)
        if verdict.shortage and grade.score < 1:
            raise HostError(verdict.shortage)
        return grade, verdict

    @asynccontextmanager
    async def untouched(self, spec: EpisodeSpec, step: int = 0) -> AsyncIterator[Machine]:
        """A machine at the start of that step, on which the policy has done nothing."""
        machine, _ = await self._provisioner.provision(spec.launch.alone)
        try:
            pipeline = machine.pipeline()
            for each in spec.next_steps[:step]:
                begin_next_step(pipeline, each.task, each.launch, spec.seed)
            await machine.execute(pipeline)
            yield machine
        except BaseException:
            self._provisioner.discard(machine, may_recycle=False)
            raise
        self._provisioner.discard(machine)

    async def idle_grade(self, spec: EpisodeSpec, step: int) -> Grade:
        """What doing nothing earns, with the same seed."""
        key = spec.step(step).verifier, spec.seed

        async def play() -> Grade:
            async with self.untouched(spec, step) as machine:
                grade, _ = await self.verify(spec, step, machine)
            if not grade.error:
                self._idle_grades.put(key, Grade(grade.score))
            return grade

        return self._idle_grades.get(key) or await self._idling.run(
            key, play, self._provisioner.jobs
        )

    async def releases(self, spec: EpisodeSpec, step: int) -> Collection[str]:
        """The withheld paths without which the task's own solution earns less."""
        solution, key = spec.task.solution, spec.verifier
        if step or not (solution and isinstance(solution, str)):
            return ()

        async def play() -> frozenset[str]:
            # With a fixed seed, so that no grade depends on which episode asked first.
            first = spec._replace(seed=0, launch=spec.launch._replace(seed=0))
            self._releases.put(key, needed := await self._needed_by(first, solution))
            return needed

        known = self._releases.get(key)
        return (
            await self._solving.run(key, play, self._provisioner.jobs) if known is None else known
        )

    async def _needed_by(self, spec: EpisodeSpec, solution: str) -> frozenset[str]:
        async with self.untouched(spec) as machine:
            if machine.client.state.driver:
                return frozenset()
            seconds = max(spec.limits.step_timeout, _LEAST_SOLUTION_SECONDS)
            (pipeline := machine.pipeline()).act(solution, seconds)
            await machine.execute(pipeline)
            without, verdict = await self.verify(spec, 0, machine)
            if not (verdict and verdict.withheld) or without.score >= 1:
                return frozenset()
            withheld = frozenset(verdict.withheld)

            async def release_all() -> Collection[str]:
                return withheld

            released, _ = await self.verify(spec, 0, machine, release_all)
        return withheld if released.score > without.score else frozenset()
