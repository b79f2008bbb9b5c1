"""What decides an episode's start."""

from collections.abc import Sequence
from typing import NamedTuple

from agentenv.engine.seeds import task_index
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.tasks.loading import name_at
from agentenv.tasks.task import Task


class Start(NamedTuple):
    """What the trainer chose for a reset."""

    seed: int | None = None
    task: Task | None = None
    episode_id: str | None = None

    @property
    def is_explicit(self) -> bool:
        """Whether it chooses the episode, which an id only names."""
        return self.seed is not None or self.task is not None


class EpisodeRequest(NamedTuple):
    """All that decides an episode's start. With no `task`, the seed chooses one."""

    seed: int
    task: Task | None = None
    group: Group | None = None

    def task_name(self, tasks: Sequence[Task]) -> str:
        """This reads no file."""
        return self.task.name if self.task else name_at(tasks, task_index(self.seed, len(tasks)))
