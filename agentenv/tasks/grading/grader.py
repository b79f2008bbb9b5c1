"""Grades an episode: the verifier, then the reward callable, then the penalties.

A fault is never the policy's choice, since a trainer leaves those out. So where grading breaks, it
is tried on an untouched start too. If it works there, the policy's work has failed.
"""

import asyncio
import dataclasses
import errno
import functools
import math
from collections.abc import Sequence

from agentenv._core.results import StepFailedError
from agentenv._host.config import StrPath
from agentenv._host.scheduler import in_thread
from agentenv.errors import (
    AgentEnvError,
    GuestFileError,
    HostError,
    MachineError,
    TaskError,
    UsageError,
)
from agentenv.machines.base import Machine
from agentenv.machines.provisioning.provisioner import Provisioner
from agentenv.tasks.episode import Episode
from agentenv.tasks.grading.callables import AskTrainer, RewardRunner
from agentenv.tasks.grading.controls import Controls
from agentenv.tasks.grading.downloads import CUT_OFF, is_cut_off
from agentenv.tasks.grading.outcome import Outcome
from agentenv.tasks.grading.scores import NO_VERIFIER, Grade, without_report
from agentenv.tasks.grading.shell import Terminal
from agentenv.tasks.grading.steps import combine, unmet_minimum
from agentenv.tasks.grading.verifier import NoForkError, read_answer
from agentenv.tasks.start import begin_next_step
from agentenv.tasks.task import conventions_of

_FILES_CLOSED = "An outcome's files can be read only while its callable runs"
_PATHS_SHOWN = 10


class Grader:
    """Its job has the episode's machine to itself, from the last action to the result."""

    def __init__(
        self, provisioner: Provisioner, rewards: RewardRunner, ask_trainer: AskTrainer
    ) -> None:
        self._rewards, self._ask_trainer = rewards, ask_trainer
        self._provisioner, self._controls = provisioner, Controls(provisioner)
        self.caller_loop: asyncio.AbstractEventLoop | None = None  # if a coroutine steps the env
        self.is_held = False  # Then nothing is graded, and an episode's machine stays as it is.

    async def grade(self, episode: Episode, machine: Machine) -> Grade:
        """This also notes in the episode what it has been paid, and whether it goes on."""
        if self.is_held:
            return Grade()
        try:
            grade = await self._score_or_forfeit(episode, machine)
        except (MachineError, HostError) as error:
            return Grade(error=f"During grading, {error}", fault="machine_fault")
        except (AgentEnvError, OSError) as error:
            return Grade(error=f"The verifier could not be set up. {error}")
        if episode.damage:
            grade = grade._replace(reason=f"{episode.damage}. {grade.reason}".rstrip())
        return grade if grade.error or grade.instruction is not None else _pay(episode, grade)

    async def open_shell(self, episode: Episode, terminal: Terminal, machine: Machine) -> None:
        """Set up the verifier as `grade` would, and run a shell in its place until that ends."""
        releases = functools.partial(
            self._controls.releases, episode.spec, len(episode.step_grades)
        )
        verifier = episode.current.verifier.as_shell(terminal)
        await verifier.run(self._provisioner, machine, episode.spec.seed, releases, math.inf)

    async def _score_or_forfeit(self, episode: Episode, machine: Machine) -> Grade:
        try:
            grade = await self._score(episode, machine)
            if grade.score < 1 and (shortage := await machine.host_shortage()):
                raise HostError(shortage)
            await episode.read_clock(machine)
            return grade
        except MachineError:
            if not (resource := machine.exhaustion()):
                raise
        episode.end(f"The machine used up {resource}, and its files are lost")
        grade = await self._failure(episode, Grade())
        if grade.error or not conventions_of(episode.spec.task).step_strategy:
            return grade
        return _combine_all(episode, grade)

    async def _score(self, episode: Episode, machine: Machine) -> Grade:
        task, grade = episode.spec.task, None
        if conventions_of(task).step_strategy:
            grade = await self._grade_task_step(episode, machine)
        elif task.verify.strip():
            grade = await self._verify(episode, machine)
        if task.reward and not (grade and (grade.error or grade.instruction is not None)):
            patch = grade.patch if grade else ""
            grade = (await self._call_reward(episode, machine, grade))._replace(patch=patch)
        return grade or NO_VERIFIER

    async def _verify(self, episode: Episode, machine: Machine) -> Grade:
        spec, step = episode.spec, len(episode.step_grades)
        releases = functools.partial(self._controls.releases, spec, step)
        try:
            grade, verdict = await self._controls.verify(
                spec, step, machine, releases, episode.began, is_final=episode.limit is not None
            )
        except NoForkError as error:
            episode.end(str(error))
            return await self._verify(episode, machine)
        if grade.error or is_cut_off(grade):
            grade = await self._failure_or_fault(episode, grade)
        if grade.error or not verdict:
            return grade
        reason = (
            grade.reason
            + _naming("Not taken from the policy", verdict.withheld)
            + _naming("Taken from the policy because the solution changes them", verdict.released)
        )
        return grade._replace(reason=reason, patch=verdict.patch)

    async def _failure_or_fault(self, episode: Episode, broken: Grade) -> Grade:
        """A verifier may get to its broken part, such as a judge, only after some work."""
        spec, step = episode.spec, len(episode.step_grades)
        solved = await self._controls.solved_grade(spec, step)
        if is_cut_off(broken) and is_cut_off(solved or await self._controls.idle_grade(spec, step)):
            return Grade(error=f"{CUT_OFF}\n{broken.output}".rstrip(), output=broken.output)
        if not broken.error or (solved and solved.error):
            return broken
        return await self._failure(episode, broken)

    async def _failure(self, episode: Episode, broken: Grade) -> Grade:
        """It earns no more than doing nothing. It stays a fault if doing nothing is one too."""
        task, idle = episode.current.task, Grade()
        if task.verify.strip():
            idle = await self._controls.idle_grade(episode.spec, len(episode.step_grades))
        if idle.error:
            return broken if broken.error else idle
        reason = broken.error.partition("\n")[0].rstrip(".")
        reason = reason and f"{reason}. Grading works on an untouched start."
        return without_report(task, reason)._replace(score=min(idle.score, 0), output=broken.output)

    async def _grade_task_step(self, episode: Episode, machine: Machine) -> Grade:
        """The whole task's grade if it ends here. Otherwise its next step begins."""
        spec, number = episode.spec, len(episode.step_grades) + 1
        is_last = number > len(spec.next_steps)
        if not is_last and episode.steps >= (spec.limits.max_episode_steps or math.inf):
            episode.limit = "step_limit"
        if (grade := await self._verify(episode, machine)).error:
            return grade._replace(error=f"In step {number}: {grade.error}")
        if unmet := unmet_minimum(episode.current.task, grade):
            grade = grade._replace(reason=f"{grade.reason} {unmet}")
        grades = (*episode.step_grades, grade)
        if unmet or is_last:
            return combine(spec.task, grades, number)
        if episode.limit == "step_limit" or episode.damage:
            return _combine_all(episode, grade)

        following = spec.step(number)
        begin_next_step(pipeline := machine.pipeline(), following.task, following.launch, spec.seed)
        try:
            await machine.execute(pipeline)
        except (TaskError, StepFailedError) as error:
            try:
                async with self._controls.untouched(spec, number):
                    episode.end(f"Step {number + 1} could not start on what the policy left")
            except TaskError:
                return Grade(error=f"In step {number + 1}: {error}", fault="setup_fault")
            return _combine_all(episode, grade)
        episode.step_grades, episode.limit = grades, None
        machine.client.streams.has_seen_submission = False
        return grade._replace(instruction=following.instruction)

    async def _call_reward(
        self, episode: Episode, machine: Machine, verdict: Grade | None
    ) -> Grade:
        grade, missed = await self._judge(episode, machine, verdict)
        if not grade.error:
            return grade
        idle = dataclasses.replace(episode, observation="")
        idle.future = episode.future
        async with self._controls.untouched(episode.spec) as untouched:
            idle_verdict = None
            if episode.spec.task.verify.strip():
                idle_verdict, _ = await self._controls.verify(episode.spec, 0, untouched)
            control, missed_too = await self._judge(idle, untouched, idle_verdict)
        if control.error and not missed_too:  # A file that the work is to make may well be missing.
            return grade
        # A judge that failed by chance has not failed the policy.
        if not missed and not (grade := (await self._judge(episode, machine, verdict))[0]).error:
            return grade
        reason = f"The reward callable failed on this work: {grade.error.splitlines()[-1]:.400}"
        return grade._replace(score=min(control.score, 0), error="", reason=reason)

    async def _judge(
        self, episode: Episode, machine: Machine, verdict: Grade | None
    ) -> tuple[Grade, bool]:
        """Also whether the callable failed for lack of a file."""
        answer = (await read_answer(machine)).decode(errors="replace")
        score = verdict.score if verdict else None
        _, parts, _, output, tests, reason, *_ = verdict or Grade()
        is_open, has_missed, reading = True, False, asyncio.Lock()

        async def read_in_turn(path: StrPath, max_bytes: int) -> bytes:
            nonlocal has_missed
            async with reading:
                if not is_open:
                    raise UsageError(_FILES_CLOSED)
                try:
                    has_missed = False
                    return await in_thread(machine.client.read_file, path, max_bytes, False)
                except GuestFileError as error:
                    has_missed = error.errno == errno.ENOENT
                    raise

        def read(path: StrPath, max_bytes: int) -> bytes:
            if not is_open:
                raise UsageError(_FILES_CLOSED)
            return episode.future.use(lambda _: read_in_turn(path, max_bytes)).result()

        spec, steps, observation = episode.spec, episode.steps, episode.observation
        outcome = Outcome(spec.seed, steps, answer, observation, score, parts, output, read, tests)
        try:
            grade = await self._rewards.run(spec.task, outcome, self._ask_trainer, self.caller_loop)
        finally:
            is_open = False
        async with reading:  # A read that the callable left behind must end first.
            reason = f"{reason} {grade.reason}".lstrip()
            grade = Grade(grade.score, grade.parts or parts, grade.error, output, tests, reason)
            return grade, has_missed and "No such file" in grade.error.rpartition("\n")[2]


def _naming(what: str, paths: Sequence[str]) -> str:
    shown = ", ".join(ascii(path)[1:-1][:200] for path in paths[:_PATHS_SHOWN])
    more = f" and {len(paths) - _PATHS_SHOWN:,} more" if len(paths) > _PATHS_SHOWN else ""
    return f" {what}: {shown}{more}." if paths else ""


def _combine_all(episode: Episode, last: Grade) -> Grade:
    """Steps that it does not reach count too, or stopping early would raise the mean."""
    spec = episode.spec
    return combine(spec.task, (*episode.step_grades, last), 1 + len(spec.next_steps))


def _pay(episode: Episode, grade: Grade) -> Grade:
    task, gain = episode.spec.task, grade.score - episode.paid
    episode.paid = grade.score
    penalty = task.step_penalty * episode.steps + task.time_penalty * episode.seconds
    if not penalty or episode.limit is None:
        return grade._replace(reward=gain)
    reason = f"{grade.reason} Penalties took {penalty:g}."
    return grade._replace(reward=gain - penalty, reason=reason)
