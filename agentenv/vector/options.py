"""The options of an env."""

import dataclasses
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

from agentenv import config
from agentenv._core import lib
from agentenv.config import StrPath, VmConfig
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.tasks.loading import TaskSet, load_tasks
from agentenv.tasks.task import Task
from agentenv.vector.chance import check_surprises, check_variation
from agentenv.vector.family import Family
from agentenv.vector.policy import Policy

# The end of each row is kept for our notes on time-outs and lost shells.
_NOTE_BYTES = 160


_OPTIONS = [
    "tasks",
    "allowed_domains",
    "policy_file",
    "max_observation_bytes",
    "obs_type",
    "warm_spares",
    "render_mode",
    "variation",
    "surprises",
    *config.TIME_CHECKS,
]
_DEFAULT_LIMITS: dict[str, Any] = {
    "step_timeout": 10,
    "episode_timeout": None,
    "max_episode_steps": 50,
}


class Limits(NamedTuple):
    step_timeout: float
    episode_timeout: float | None
    max_episode_steps: int | None


def output_limit_of(options: Mapping[str, Any]) -> int:
    size = options.get("max_observation_bytes", EnvOptions.max_observation_bytes)
    return (
        config.whole_number("max_observation_bytes", size, 512, lib.WIRE_MAX_OUTPUT) - _NOTE_BYTES
    )


def _lower(ours: Any, theirs: Any) -> Any:
    return min((limit for limit in (ours, theirs) if limit is not None), default=None)


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    family: Family
    vm: VmConfig
    tasks: Sequence[Task]
    policy: Policy
    limits: Mapping[str, Any]  # only those that were given
    max_observation_bytes: int = 16384
    obs_type: str = "text"
    warm_spares: bool = True
    render_mode: str | None = None
    variation: tuple[str, ...] = ()
    surprises: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "variation", check_variation(self.variation))
        object.__setattr__(self, "surprises", check_surprises(self.surprises, self.family))
        limit = self.max_observation_bytes
        config.whole_number("max_observation_bytes", limit, 512, lib.WIRE_MAX_OUTPUT)
        config.one_of("obs_type", self.obs_type, ["text", "array"][: 1 + self.family._is_terminal])
        config.flag("warm_spares", self.warm_spares)
        if self.render_mode is not None and not (
            self.render_mode == "rgb_array" and self.family.frame_shape
        ):
            raise ArgumentError(f"This env has no render mode {self.render_mode!r}")
        for task in () if isinstance(self.tasks, TaskSet) else self.tasks:
            self.check_task(task)

    @property
    def output_limit(self) -> int:
        return self.max_observation_bytes - _NOTE_BYTES

    def limits_for(self, task: Task) -> Limits:
        """A task's limit replaces a default. Where the env was given one too, the lower holds."""
        given = {
            k: _lower(self.limits.get(k), task.limits.get(k))
            for k in _DEFAULT_LIMITS
            if k in self.limits or k in task.limits
        }
        return Limits(**_DEFAULT_LIMITS | given)

    def vm_for(self, task: Task, image: StrPath | None) -> VmConfig:
        quotas = {k: _lower(getattr(self.vm, k), task.limits.get(k)) for k in config.QUOTA_CHECKS}
        own: dict[str, Any] = (
            {"image": str(image), "rootfs": None, "snapshot_path": None}
            if image and image != self.vm.image
            else {}
        )
        return dataclasses.replace(self.vm, **quotas, **own)

    def check_task(self, task: Task) -> None:
        if not isinstance(task, Task):
            raise ArgumentTypeError(f"Expected a Task, not {task!r:.80}")
        if self.obs_type == "array" and len(task.instruction.encode()) > self.max_observation_bytes:
            raise ArgumentError(f"The instruction of {task.name!r} exceeds max_observation_bytes")

    def find_task(self, wanted: Task | str) -> Task:
        if isinstance(wanted, str) and isinstance(self.tasks, TaskSet):
            return self.tasks._find(wanted)
        if isinstance(wanted, str):
            return _named(wanted, self.tasks)
        self.check_task(wanted)
        return wanted

    @classmethod
    def take_from(
        cls, kind: type[Family], arguments: Mapping[str, Any], others: dict[str, Any]
    ) -> Self:
        """`others` holds the defaults of the caller's own options, and gets their values."""
        own = list(inspect.signature(kind).parameters)
        options = config.gather_options(arguments, [*_OPTIONS, *config.VM_OPTIONS, *own, *others])
        others.update({name: options.pop(name) for name in others if name in options})
        family = kind(**{name: options.pop(name) for name in own if name in options})
        family._configure(options)
        if not options.keys() & {"image", "rootfs"}:
            options["image"] = family.image
        options["frame_shape"] = family.frame_shape

        tasks = options.pop("tasks", None)
        limits = {name: options.pop(name) for name in config.TIME_CHECKS if name in options}
        for name, limit in limits.items():
            if limit is not None or name == "step_timeout":
                limits[name] = config.TIME_CHECKS[name](name, limit)
        policy = Policy.of(options.pop("allowed_domains", None), options.pop("policy_file", None))
        tasks = _as_tasks(family.tasks() if tasks is None else tasks, family)
        return cls(family, VmConfig.take_from(options), tasks, policy, limits, **options)


def _named(name: str, tasks: Sequence[Task]) -> Task:
    by_name = {task.name: task for task in tasks}
    return by_name[config.one_of("task", name, by_name)]


def _as_tasks(tasks: Any, family: Family) -> Sequence[Task]:
    def load(name: StrPath) -> Sequence[Task]:
        is_word = isinstance(name, str) and not set(name) & set("/.") and not os.path.exists(name)
        return (
            [_named(str(name), family.tasks())] if is_word and family.tasks() else load_tasks(name)
        )

    if isinstance(tasks, str | os.PathLike):
        return load(tasks)
    if not isinstance(tasks, Task | Iterable):
        raise ArgumentTypeError(f"tasks must be a list of Tasks or a path, not {tasks!r:.80}")
    if not isinstance(tasks, TaskSet):
        listed = [tasks] if isinstance(tasks, Task) else tasks
        tasks = tuple(
            task
            for each in listed
            for task in (load(each) if isinstance(each, str | os.PathLike) else [each])
        )
    if not tasks:
        raise ArgumentError("tasks is empty")
    return cast(Sequence[Task], tasks)
