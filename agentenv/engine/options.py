"""The options of an env."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, cast

from agentenv._core import MAX_OUTPUT
from agentenv._host import config
from agentenv._host.config import Limits, StrPath, VmConfig, option
from agentenv.engine.family import Family, HookedFamily, hooks_of
from agentenv.engine.fault_injection import check_family_has, check_surprises
from agentenv.engine.randomization import check_variation
from agentenv.engine.security_policy import SecurityPolicy
from agentenv.errors import ArgumentError, ArgumentTypeError
from agentenv.tasks.loading import TaskSet, files_of, load_tasks
from agentenv.tasks.task import Task

# The end of each row is kept for our notes on time-outs and lost shells.
_NOTE_BYTES = 160
_MAX_REWARD_WORKERS = 4096


def _observation_bytes(name: str, value: Any) -> int:
    return config.whole_number(name, value, 512, MAX_OUTPUT)


def _reward_workers(name: str, value: Any) -> int | None:
    return None if value is None else config.count(1, _MAX_REWARD_WORKERS)(name, value)


def observation_bytes_of(options: Mapping[str, Any]) -> int:
    name = "max_observation_bytes"
    return _observation_bytes(name, options.get(name, EnvOptions.max_observation_bytes))


def output_limit_of(options: Mapping[str, Any]) -> int:
    return observation_bytes_of(options) - _NOTE_BYTES


def _lower(ours: Any, theirs: Any) -> Any:
    return min((limit for limit in (ours, theirs) if limit is not None), default=None)


@dataclasses.dataclass(frozen=True)
class EnvOptions:
    """An env's options, checked. docs/reference.md describes them."""

    family: Family
    vm: VmConfig
    tasks: Sequence[Task]
    security_policy: SecurityPolicy
    limits: Mapping[str, Any]  # only those that were given
    max_observation_bytes: int = option(_observation_bytes, 16384)
    obs_type: str = option(config.text, "text")
    warm_spares: bool = option(config.flag, True)
    reward_workers: int | None = option(_reward_workers)
    render_mode: str | None = option(lambda _, mode: mode)
    variation: tuple[str, ...] = option(check_variation, ())
    surprises: Mapping[str, float] = option(check_surprises)

    def __post_init__(self) -> None:
        for name, check in config.checks_of(self).items():
            object.__setattr__(self, name, check(name, getattr(self, name)))
        check_family_has(self.hooks, self.surprises)
        obs_types = ["text", "array"] if self.hooks.is_terminal else ["text"]
        config.one_of("obs_type", self.obs_type, obs_types)
        can_render = self.render_mode == "rgb_array" and self.family.frame_shape
        if self.render_mode is not None and not can_render:
            raise ArgumentError(f"This env has no render mode {self.render_mode!r}")
        for task in () if isinstance(self.tasks, TaskSet) else self.tasks:
            self.check_task(task)

    @property
    def output_limit(self) -> int:
        return self.max_observation_bytes - _NOTE_BYTES

    @functools.cached_property
    def hooks(self) -> HookedFamily:
        return hooks_of(self.family)

    def limits_for(self, task: Task) -> Limits:
        """A task's limit replaces a default. Where the env was given one too, the lower holds."""
        given = (k for k in config.TIME_CHECKS if k in self.limits or k in task.limits)
        return Limits(**{k: _lower(self.limits.get(k), task.limits.get(k)) for k in given})

    def vm_for(self, task: Task, image: StrPath | None) -> VmConfig:
        quotas = {k: _lower(getattr(self.vm, k), task.limits.get(k)) for k in config.QUOTA_CHECKS}
        own: dict[str, Any] = {}
        if image and image != self.vm.image:
            own = {"image": str(image), "rootfs": None, "snapshot_path": None}
        return dataclasses.replace(self.vm, **quotas, **own)

    def check_task(self, task: Task) -> None:
        if not isinstance(task, Task):
            raise ArgumentTypeError(f"Expected a Task, not {task!r:.80}")
        if self.obs_type == "array" and len(task.instruction.encode()) > self.max_observation_bytes:
            raise ArgumentError(f"The instruction of {task.name!r} exceeds max_observation_bytes")

    def find_task(self, wanted: Task | str) -> Task:
        if not isinstance(wanted, str):
            self.check_task(wanted)
            return wanted
        if files := files_of(self.tasks):
            return files.find(wanted)
        return self._by_name[config.one_of("task", wanted, self._by_name)]

    @functools.cached_property
    def _by_name(self) -> dict[str, Task]:
        return {task.name: task for task in self.tasks}

    @classmethod
    def take_from(
        cls,
        kind: type[Family],
        arguments: Mapping[str, Any],
        others: dict[str, Any],
        listed_tasks: Sequence[Task] | None = None,
    ) -> Self:
        """`others` holds the defaults of the caller's own options, and gets their values.

        `listed_tasks` are those that the same arguments gave before.
        """
        own = list(inspect.signature(kind).parameters)
        options = config.gather_options(arguments, [*OPTIONS, *config.VM_OPTIONS, *own, *others])
        others.update({name: options.pop(name) for name in others if name in options})
        family = kind(**{name: options.pop(name) for name in own if name in options})
        hooks_of(family).configure(options)
        if not options.keys() & {"image", "rootfs"}:
            options["image"] = family.image
        options["frame_shape"] = family.frame_shape

        tasks = options.pop("tasks", None)
        limits = {name: options.pop(name) for name in config.TIME_CHECKS if name in options}
        for name, limit in limits.items():
            if limit is not None or name == "step_timeout":
                limits[name] = config.TIME_CHECKS[name](name, limit)
        policy = SecurityPolicy.of(
            options.pop("allowed_domains", None), options.pop("policy_file", None)
        )
        tasks = listed_tasks or _as_tasks(family.tasks() if tasks is None else tasks, family)
        return cls(family, VmConfig.take_from(options), tasks, policy, limits, **options)


OPTIONS = (
    "tasks",
    "allowed_domains",
    "policy_file",
    *config.checks_of(EnvOptions),
    *config.TIME_CHECKS,
)


def _as_tasks(tasks: Any, family: Family) -> Sequence[Task]:
    def load(name: StrPath) -> Sequence[Task]:
        is_word = isinstance(name, str) and not set(name) & set("/.") and not os.path.exists(name)
        if is_word and (by_name := {task.name: task for task in family.tasks()}):
            return [by_name[config.one_of("task", name, by_name)]]
        return load_tasks(name)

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
