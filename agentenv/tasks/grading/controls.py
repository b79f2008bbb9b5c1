"""Plays a task on an untouched start, to tell the task's doing from the policy's."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar, cast

from agentenv._core.results import StepFailedError
from agentenv._host.lru import LruCache
from agentenv._host.scheduler import in_thread
from agentenv._host.single_flight import SingleFlight
from agentenv.errors import HostError, TaskError
from agentenv.machines.base import Machine
from agentenv.machines.provisioning.provisioner import Provisioner
from agentenv.tasks.episode import EpisodeSpec
from agentenv.tasks.grading.downloads import is_cut_off
from agentenv.tasks.grading.scores import Grade, grade_verdict
from agentenv.tasks.grading.verifier import NoForkError, Releases, Verdict, no_releases
from agentenv.tasks.start import begin_next_step
from agentenv.tasks.task import conventions_of

_Result = TypeVar("_Result")

_KEPT = 4096
_LONG_REPORT_BYTES = 1 << 16
_LEAST_SOLUTION_SECONDS = 600


class Controls:
    """Each control is played only once an episode needs it, and its result is kept."""

    def __init__(self, provisioner: Provisioner) -> None:
        self._provisioner = provisioner
        self._results: LruCache[Hashable, Any] = LruCache(_KEPT)
        self._playing: SingleFlight[Any] = SingleFlight(keeps_failures=False)

    async def verify(
        self,
        spec: EpisodeSpec,
        step: int,
        machine: Machine,
        releases: Releases = no_releases,
        began: float = math.inf,
        *,
        is_final: bool = True,
    ) -> tuple[Grade, Verdict | None]:
        """Run the verifier of the task's step. If it broke, the grade has an error."""
        current = spec.step(step)
        try:
            verdict = await current.verifier.run(
                self._provisioner, machine, spec.seed, releases, began, is_final=is_final
            )
            is_whole = not conventions_of(spec.task).step_strategy
            arguments = current.task, verdict.reply, verdict.refusal, is_whole
            if verdict.reply.arg < _LONG_REPORT_BYTES and not conventions_of(spec.task).repository:
                grade = grade_verdict(*arguments)
            else:
                grade = await in_thread(grade_verdict, *arguments, may_abandon=True)
        except NoForkError:
            raise
        except (TaskError, StepFailedError) as error:
            return Grade(error=f"{error}."), None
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

        async def play() -> Grade:
            async with self.untouched(spec, step) as machine:
                grade, _ = await self.verify(spec, step, machine)
            return grade if grade.error or is_cut_off(grade) else Grade(grade.score)

        key = "idle", spec.step(step).verifier, spec.seed
        return await self._once(key, play, partial(_will_repeat, spec))

    async def solved_grade(self, spec: EpisodeSpec, step: int) -> Grade | None:
        """What the task's solution earns, if it can be played."""
        first = _with_first_seed(spec)

        async def play() -> Grade:
            async with self.untouched(first) as machine:
                await _solve(first, step, machine)
                releases = partial(self.releases, first, step)
                grade, _ = await self.verify(first, step, machine, releases)
            return grade if grade.error or is_cut_off(grade) else Grade(grade.score)

        if not _solution(spec, step):
            return None
        return await self._once(("solved", spec.verifier), play, partial(_will_repeat, spec))

    async def releases(self, spec: EpisodeSpec, step: int) -> Collection[str]:
        """The withheld paths without which the task's own solution earns less."""
        first = _with_first_seed(spec)

        async def play() -> Collection[str]:
            async with self.untouched(first) as machine:
                if not await _solve(first, step, machine):
                    return ()
                without, verdict = await self.verify(first, step, machine)
                if not (verdict and verdict.withheld) or without.score >= 1:
                    return ()

                async def release_all() -> Collection[str]:
                    return verdict.withheld

                released, _ = await self.verify(first, step, machine, release_all)
            return verdict.withheld if released.score > without.score else ()

        return await self._once(("releases", spec.verifier), play) if _solution(spec, step) else ()

    async def _once(
        self,
        key: Hashable,
        play: Callable[[], Awaitable[_Result]],
        keeps: Callable[[_Result], bool] = lambda _: True,
    ) -> _Result:
        async def play_and_keep() -> _Result:
            if keeps(result := await play()):
                self._results.put(key, result)
            return result

        if (result := self._results.get(key)) is None:
            result = await self._playing.run(key, play_and_keep, self._provisioner.jobs)
        return cast("_Result", result)


def _with_first_seed(spec: EpisodeSpec) -> EpisodeSpec:
    """So that no grade depends on which episode asked first."""
    return spec._replace(seed=0, launch=spec.launch._replace(seed=0))


def _will_repeat(spec: EpisodeSpec, grade: Grade) -> bool:
    """The hosts that a verifier needs can go away, and come back."""
    return not (grade.error or spec.launch.network.verifier)


def _solution(spec: EpisodeSpec, step: int) -> str:
    """Only one that is a single action can be played here."""
    solution = spec.task.solution
    return solution if isinstance(solution, str) and not step else ""


async def _solve(spec: EpisodeSpec, step: int, machine: Machine) -> bool:
    """Returns whether there was a solution to play."""
    if machine.client.state.driver or not (solution := _solution(spec, step)):
        return False
    pipeline = machine.pipeline()
    pipeline.act(solution, max(spec.limits.step_timeout, _LEAST_SOLUTION_SECONDS))
    await machine.execute(pipeline)
    return True
