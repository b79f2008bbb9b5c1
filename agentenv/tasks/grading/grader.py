"""Grades an episode: the verifier, then the reward callable, then the penalties."""

import asyncio
import math

from agentenv._scheduler import in_thread
from agentenv.backends.base import Machine
from agentenv.config import StrPath
from agentenv.errors import AgentEnvError, MachineError, TaskError, UsageError
from agentenv.provisioning.provisioner import Provisioner
from agentenv.tasks.episode import Episode
from agentenv.tasks.grading.artifacts import ArtifactError
from agentenv.tasks.grading.callables import AskTrainer, RewardRunner
from agentenv.tasks.grading.outcome import Outcome
from agentenv.tasks.grading.scores import NO_VERIFIER, Grade, grade_verdict, without_report
from agentenv.tasks.grading.steps import combine, unmet_minimum
from agentenv.tasks.grading.verifier import read_answer
from agentenv.tasks.start import begin_next_step
from agentenv.tasks.task import conventions_of, listed_tests

_FILES_CLOSED = "An outcome's files can be read only while its callable runs"


class Grader:
    """Its job has the episode's machine to itself, from the last action to the result."""

    def __init__(
        self, provisioner: Provisioner, rewards: RewardRunner, ask_trainer: AskTrainer
    ) -> None:
        self._provisioner, self._rewards, self._ask_trainer = provisioner, rewards, ask_trainer
        self.caller_loop: asyncio.AbstractEventLoop | None = None  # if a coroutine steps the env

    async def grade(self, episode: Episode, machine: Machine) -> Grade:
        """This also notes in the episode what it has been paid, and whether it goes on."""
        try:
            grade = await self._score(episode, machine)
            await episode.read_clock(machine)
        except MachineError as error:
            return Grade(error=f"During grading, {error}", fault="machine_fault")
        except (AgentEnvError, OSError) as error:
            return Grade(error=f"The verifier could not be set up. {error}")
        return grade if grade.error or grade.instruction is not None else _pay(episode, grade)

    async def _score(self, episode: Episode, machine: Machine) -> Grade:
        task, grade = episode.spec.task, None
        if conventions_of(task).step_strategy:
            grade = await self._grade_task_step(episode, machine)
        elif task.verify.strip():
            grade = await self._verify(episode, machine)
        if task.reward and not (grade and (grade.error or grade.instruction is not None)):
            grade = await self._judge(episode, machine, grade)
        return grade or NO_VERIFIER

    async def _verify(self, episode: Episode, machine: Machine) -> Grade:
        spec = episode.current
        try:
            reply = await spec.verifier.run(
                self._provisioner, machine, episode.spec.seed, is_final=episode.limit is not None
            )
        except ArtifactError as error:
            if not listed_tests(spec.task):
                raise
            return without_report(spec.task, f"{error}.")
        is_whole = not conventions_of(episode.spec.task).step_strategy
        return grade_verdict(spec.task, reply, is_whole=is_whole)

    async def _grade_task_step(self, episode: Episode, machine: Machine) -> Grade:
        """The whole task's grade if it ends here. Otherwise its next step begins."""
        spec, number = episode.spec, len(episode.step_grades) + 1
        count = 1 + len(spec.next_steps)
        if number < count and episode.steps >= (spec.limits.max_episode_steps or math.inf):
            episode.limit = "step_limit"
        if (grade := await self._verify(episode, machine)).error:
            return grade._replace(error=f"In step {number}: {grade.error}")
        if unmet := unmet_minimum(episode.current.task, grade):
            grade = grade._replace(reason=f"{grade.reason} {unmet}")
        grades = (*episode.step_grades, grade)
        if unmet or number == count:
            return combine(spec.task, grades, number)
        if episode.limit == "step_limit":
            return combine(spec.task, grades, count)  # Stalling must not raise the mean.

        following = spec.next_steps[number - 1]
        begin_next_step(pipeline := machine.pipeline(), following.task, following.launch, spec.seed)
        try:
            await machine.execute(pipeline)
        except TaskError as error:
            return Grade(error=f"In step {number + 1}: {error}", fault="setup_fault")
        episode.step_grades, episode.limit = grades, None
        machine.client.streams.has_seen_submission = False
        return grade._replace(instruction=following.instruction)

    async def _judge(self, episode: Episode, machine: Machine, verdict: Grade | None) -> Grade:
        answer = (await read_answer(machine)).decode(errors="replace")
        score = verdict.score if verdict else None
        _, parts, _, output, tests, reason, *_ = verdict or Grade()
        is_open, reading = True, asyncio.Lock()

        async def read_in_turn(path: StrPath, max_bytes: int) -> bytes:
            async with reading:
                if not is_open:
                    raise UsageError(_FILES_CLOSED)
                return await in_thread(machine.client.read_file, path, max_bytes, False)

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
            return Grade(grade.score, grade.parts or parts, grade.error, output, tests, reason)


def _pay(episode: Episode, grade: Grade) -> Grade:
    task, gain = episode.spec.task, grade.score - episode.paid
    episode.paid = grade.score
    penalty = task.step_penalty * episode.steps + task.time_penalty * episode.seconds
    if not penalty or episode.limit is None:
        return grade._replace(reward=gain)
    reason = f"{grade.reason} Penalties took {penalty:g}."
    return grade._replace(reward=gain - penalty, reason=reason)
