"""A running episode: what it plays, its machine, and what it has earned and spent."""

import dataclasses
import math
from collections.abc import Hashable
from typing import NamedTuple

from agentenv._host.config import Limits
from agentenv._host.threads import Future
from agentenv.errors import TaskError
from agentenv.machines.base import Machine
from agentenv.machines.provisioning.future import MachineFuture
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.tasks.grading.scores import Grade
from agentenv.tasks.grading.verifier import Verifier
from agentenv.tasks.task import Task


class EpisodeSpec(NamedTuple):
    """A task as one env runs it, with one seed. The set-up may add to the instruction."""

    task: Task
    launch: LaunchSpec
    verifier: Verifier
    limits: Limits
    instruction: str
    seed: int = 0
    next_steps: tuple["EpisodeSpec", ...] = ()  # of a task with steps

    def step(self, index: int) -> "EpisodeSpec":
        return self.next_steps[index - 1] if index else self


@dataclasses.dataclass(eq=False)
class Episode:
    """One on this host, from when it is prefetched until the next one replaces it."""

    request: Hashable  # the engine's, by which it knows a spare again; None for a clean one
    spec: EpisodeSpec  # a stand-in, until its task has been resolved
    id: str = ""  # A spare has none yet.

    # As of the last step that was to be graded
    steps: int = 0
    observation: str = ""
    limit: str | None = None  # what ended it: empty for a submission, and None while it goes on
    damage: str = ""  # why its machine can take no more actions

    began: float = math.inf  # by `time.monotonic`
    paid: float = 0.0  # by dense grading
    seconds: float = 0.0  # that its actions took, as last read from the guest
    step_grades: tuple[Grade, ...] = ()  # of the task's steps that lie behind it
    age_ms: int = 0  # when its clock was last stopped or set back
    step_began_ms: int = 0  # its age when the task's current step began

    future: MachineFuture = dataclasses.field(init=False)
    grading: Future[Grade] | None = dataclasses.field(init=False, default=None)

    @property
    def machine(self) -> Machine | None:
        """Nothing before its start, or after a fault."""
        return None if self.future.is_released else self.future.machine

    @property
    def current(self) -> EpisodeSpec:
        """Of the task's step that is being played."""
        return self.spec.step(len(self.step_grades))

    @property
    def start_error(self) -> BaseException | None:
        if isinstance(error := self.future.error, TaskError):
            return TaskError(f"Task {self.spec.task.name!r}: {error}")
        return error

    def prefetch(self) -> None:
        self.future.prefetch()

    def is_usable(self) -> bool:
        return self.future.is_usable()

    def release(self) -> None:
        self.future.release()

    def end(self, damage: str) -> None:
        """It is graded as it stands, as after a submission."""
        self.damage, self.limit = self.damage or damage, self.limit or ""

    def copy(self) -> "Episode":
        """For a clone, which is yet to get its `future`."""
        return dataclasses.replace(self)

    async def read_clock(self, machine: Machine) -> None:
        """The guest times the actions, so no episode pays for the trainer or another env."""
        if self.spec.task.time_penalty:
            (pipeline := machine.pipeline()).read_clock("clock")
            self.seconds += (await machine.execute(pipeline))["clock"].arg / 1000
