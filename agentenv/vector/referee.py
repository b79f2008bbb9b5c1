"""Grades rows without holding up the others: workers stage files, and the batch runs verifiers."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from agentenv._core import Batch, lib
from agentenv._core.channel import Reply
from agentenv._core.results import milliseconds
from agentenv.errors import AgentEnvError, MachineError
from agentenv.sandbox.supply import Supply
from agentenv.tasks.grading import NO_VERIFIER, Grade, ask_callable, grade_verdict
from agentenv.vector.lane import Lane
from agentenv.vector.ledger import Ending
from agentenv.vector.rows import Rows


@dataclasses.dataclass
class Account:
    """What an episode has earned and spent so far."""

    paid: float = 0.0  # by dense grading
    seconds: float = 0.0  # that its actions took, as last read from the guest
    limit: str | None = None  # which one ended it: empty for a submission, None while it goes on
    verifier_output: str = ""


class Referee:
    """Its methods return how the row's step ended, or None while that is still open."""

    def __init__(
        self,
        batch: Batch,
        rows: Rows,
        lanes: list[Lane],
        supply: Supply,
        announce: Callable[[int, Future[Any]], None],
    ) -> None:
        self.accounts = [Account() for _ in lanes]
        self._batch = batch
        self._rows = rows
        self._lanes = lanes
        self._supply = supply
        self._announce = announce

    def begin(self, row: int, limit: str | None) -> Ending | None:
        lane = self._lanes[row]
        task, examiner = lane.plan.course.task, lane.plan.course.examiner
        self.accounts[row].limit = limit
        if not task.verify.strip():
            return self._conclude(row, None if task.reward else NO_VERIFIER)
        if examiner.needs_staging or limit is None:
            self._batch.detach(row)
            lane.examination = self._supply.submit(
                examiner.stage, self._supply, lane.machine, limit is not None
            )
            self._announce(row, lane.examination)
        else:
            self._verify(row, examiner.script)
        return None

    def on_staged(self, row: int) -> Ending | None:
        job = self._lanes[row].examination
        assert job
        try:
            machine, script = job.result()
        except MachineError as error:
            return Ending.fault("machine_fault", f"Before grading, {error}")
        except (AgentEnvError, OSError) as error:
            return Ending.fault("verifier_fault", f"The verifier could not be set up. {error}")
        self._batch.attach(row, machine.channel.fd)
        self._verify(row, script)
        return None

    def _verify(self, row: int, script: bytes) -> None:
        plan = self._lanes[row].plan
        self._batch.verify(row, script, plan.seed, milliseconds(plan.course.task.verify_timeout))

    def on_verdict(self, row: int, reply: Reply) -> Ending:
        lane = self._lanes[row]
        if lane.examination and lane.machine:
            self._batch.attach(row, lane.machine.channel.fd)
            lane.end_examination()
        return self._conclude(row, grade_verdict(lane.plan.course.task, reply))

    def _conclude(self, row: int, grade: Grade | None) -> Ending:
        lane, account, steps = self._lanes[row], self.accounts[row], int(self._batch.steps[row])
        task, machine = lane.plan.course.task, lane.machine
        assert machine
        try:
            if task.reward and not (grade and grade.error):
                facts = {"seed": lane.plan.seed, "steps": steps}
                grade = ask_callable(
                    task, machine, grade, observation=self._rows.text(row), **facts
                )
            self.read_clock(row)
        except MachineError as error:
            return Ending.fault("machine_fault", f"During grading, {error}")
        assert grade
        account.verifier_output = grade.output
        if grade.error:
            return Ending.fault("verifier_fault", grade.error)

        reward, account.paid = grade.score - account.paid, grade.score
        if account.limit is None:
            return Ending(reward, reward_parts=grade.parts)
        reward -= task.step_penalty * steps + task.time_penalty * account.seconds
        return Ending.graded(reward, grade, account.limit)

    def read_clock(self, row: int) -> None:
        """The guest times the actions, so no episode pays for the trainer or another env."""
        lane = self._lanes[row]
        if lane.machine and lane.plan.course.task.time_penalty:
            self.accounts[row].seconds += lane.machine.channel.require(lib.WIRE_CLOCK).arg / 1000
