"""The options of an env."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from agentenv import config
from agentenv._core import lib
from agentenv.config import VmConfig
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.tasks.task import Task

# The end of each row is kept for our notes on time-outs and lost shells.
NOTE_BYTES = 160


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    vm: VmConfig
    tasks: Sequence[Task]
    step_timeout: float = 10
    episode_timeout: float | None = None
    max_episode_steps: int | None = 50
    max_observation_bytes: int = 16384
    obs_type: str = "text"
    warm_spares: bool = True
    render_mode: None = None

    def __post_init__(self) -> None:
        config.seconds("step_timeout", self.step_timeout)
        if self.episode_timeout is not None:
            config.seconds("episode_timeout", self.episode_timeout)
        if self.max_episode_steps is not None:
            config.whole_number("max_episode_steps", self.max_episode_steps, 1, 1 << 62)
        limit = self.max_observation_bytes
        config.whole_number("max_observation_bytes", limit, 512, lib.WIRE_MAX_OUTPUT)
        config.one_of("obs_type", self.obs_type, ["text", "array"])
        config.flag("warm_spares", self.warm_spares)
        if self.render_mode is not None:
            raise ArgumentError(f"This env has no render modes, so not {self.render_mode!r}")
        for task in self.tasks:
            self.check_task(task)

    def check_task(self, task: Task) -> None:
        if not isinstance(task, Task):
            raise ArgumentTypeError(f"Expected a Task, not {task!r:.80}")
        if self.obs_type == "array" and len(task.instruction.encode()) > self.max_observation_bytes:
            raise ArgumentError(f"The instruction of {task.name!r} exceeds max_observation_bytes")

    def find_task(self, wanted: Task | str) -> Task:
        if isinstance(wanted, str):
            by_name = {task.name: task for task in self.tasks}
            return by_name[config.one_of("task", wanted, by_name)]
        self.check_task(wanted)
        return wanted

    @classmethod
    def gather(cls, arguments: Mapping[str, Any], extra: Iterable[str] = ()) -> dict[str, Any]:
        own = [field.name for field in dataclasses.fields(cls) if field.name != "vm"]
        return config.gather_options(arguments, [*own, *config.VM_OPTIONS, *extra])

    @classmethod
    def of(cls, gathered: Mapping[str, Any], default_tasks: Sequence[Task]) -> Self:
        options = dict(gathered)
        tasks = options.pop("tasks", None)
        if tasks is None:
            tasks = default_tasks
        elif isinstance(tasks, Task):
            tasks = [tasks]
        elif isinstance(tasks, str) or not isinstance(tasks, Iterable):
            raise ArgumentTypeError(f"tasks must be a list of Tasks, not {tasks!r:.80}")
        if not (tasks := tuple(tasks)):
            raise ArgumentError("tasks is empty")
        return cls(VmConfig.take_from(options), tasks, **options)
