"""The description of a task."""

import dataclasses
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from agentenv._host import config
from agentenv._host.frozen import Frozen
from agentenv._host.network_rules import Domains
from agentenv.errors import ArgumentError
from agentenv.tasks import fields
from agentenv.tasks.containers import Container
from agentenv.tasks.grading.outcome import Outcome

Files: TypeAlias = Mapping[str, str | bytes | Path]

Solver: TypeAlias = Callable[[Any], Generator[Any, Any, None]]

_NOTHING: Any = Frozen()


class Ruling(NamedTuple):
    """What a set's rules make of a test log."""

    statuses: dict[str, str]
    unmet: list[str]  # the tests that keep the work from counting


class Judge(Protocol):
    """A set's rules. It is a tuple, so that its content counts in the task's digest."""

    def rule(self, log: str, task: "Task") -> Ruling: ...


class Repository(NamedTuple):
    """What a task that was made from a row knows of the repository in its working directory."""

    preparation: tuple[str, ...]  # scripts, each of which adds a layer to the image
    judge: Judge  # of the log that the verifier wrote
    work: tuple[str, ...]  # the files that its fix changes
    tests: tuple[str, ...] = ()  # those that its verifier changes
    hidden: tuple[str, ...] = ()  # paths of the image that only the verifier's machine has


class Hook(NamedTuple):
    """A command that gathers evidence in a container, before the artifacts are taken."""

    service: str
    command: str
    timeout: float
    user: str | None = None


class Artifact(NamedTuple):
    """A path of a container's, but for what matches one of tar's `excluded` patterns."""

    service: str
    path: str
    excluded: tuple[str, ...] = ()


class Conventions(NamedTuple):
    """What a task's format decides for it. The defaults are ours, and Harbor's differ."""

    reward_folder: str = ""  # one more that only the verifier can write
    solution_folder: str = ""  # where its solution writes itself, as any user
    tells_image: bool = False  # Its scripts get $IMAGE_USER and $IMAGE_WORKDIR.
    shares_home: bool = False  # Its verifier has the policy's home and import path.
    has_our_commands: bool = True  # Its verifier may run `untrusted` and `safe-pytest`.
    averages_parts: bool = True  # Otherwise one of several must be `reward`, or have a weight.
    shares_grades: bool = True  # Equal artifacts of episodes that run together are graded once.
    repository: Repository | None = None

    containers: Mapping[str, Container] = _NOTHING  # in place of the services that have images
    hooks: tuple[Hook, ...] = ()
    artifacts: tuple[Artifact, ...] = ()  # of sidecars, and those with exclusions
    stops_policy: bool = False  # before anything is taken from a sidecar

    # A task with steps is the first of them. Each of the others goes on with the same machine.
    step_strategy: str = ""  # "mean" or "final", if it has steps
    next_steps: tuple["Task", ...] = ()
    min_reward: Mapping[str, float] = _NOTHING


_OURS = Conventions()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A goal, with what prepares and grades it. docs/tasks.md describes each field."""

    instruction: str = dataclasses.field(kw_only=False)
    name: str = "task"
    tags: Sequence[str] = ()
    solution: str | Solver = ""

    # The machine
    image: str | Path | None = None
    limits: Mapping[str, float | str] = _NOTHING
    allowed_domains: Domains | None = None
    workdir: str | None = None
    user: str | None = None
    env: Mapping[str, str] = _NOTHING
    read_only: Sequence[str] = ()

    # The start, in this order
    accounts: Sequence[str] = ()
    files: Files = _NOTHING
    prepare: str = ""
    prepare_timeout: float = 600
    services: Mapping[str, Mapping[str, Any]] = _NOTHING
    setup: str = ""
    setup_timeout: float = 60

    # The reward
    tests: Files = _NOTHING
    verify: str = ""
    verify_timeout: float = 60
    verify_image: str | Path | None = None
    artifacts: Sequence[str] = ()
    reward: Callable[[Outcome], float | Mapping[str, float]] | None = None
    weights: Mapping[str, float] = _NOTHING
    step_penalty: float = 0
    time_penalty: float = 0
    dense: bool = False
    fail_to_pass: Sequence[str] = ()
    pass_to_pass: Sequence[str] = ()
    protected: Sequence[str] = ()

    _conventions: Conventions = _OURS

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, _CHECKS[field.name](field.name, value))
        if listed_tests(self) and not self.verify.strip():
            raise ArgumentError("Listed tests need a verify script, to write a report of them")
        if listed_tests(self) and self.weights and not self.reward:
            raise ArgumentError("Listed tests score 0 or 1, with no parts for weights to weigh")
        if both := set(self.fail_to_pass) & set(self.pass_to_pass):
            raise ArgumentError(f"{min(both)!r:.200} is in both fail_to_pass and pass_to_pass")
        if not self.artifacts and (idle := [p for p in self.protected if p[0] != "!"]):
            raise ArgumentError(
                f"The pattern {idle[0]!r:.80} in protected needs artifacts: without them the "
                "verifier runs on the policy's machine, and sees its files"
            )
        if self.dense and self._conventions.step_strategy:
            raise ArgumentError("A task with steps is graded after each, and cannot be dense")

    def __deepcopy__(self, memo: object) -> Self:
        """Gymnasium copies an env's options, and must not copy a reward callable."""
        return self

    def __repr__(self) -> str:
        given = (f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        shown = (f"{name}={getattr(self, name)!r}" for name in given if name[0] != "_")
        return f"Task({', '.join(shown)})"


def listed_tests(task: Task) -> tuple[str, ...]:
    return (*task.fail_to_pass, *task.pass_to_pass)


def conventions_of(task: Task) -> Conventions:
    return task._conventions  # noqa: SLF001 (kept off the public fields)


def with_conventions(task: Task, **changes: Any) -> Task:
    return dataclasses.replace(task, _conventions=conventions_of(task)._replace(**changes))


def next_steps(task: Task) -> Sequence[Task]:
    return conventions_of(task).next_steps


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("instruction", "name", "workdir", "user"), fields.text),
    **dict.fromkeys(("prepare", "setup", "verify"), fields.script),
    "solution": lambda name, value: value if callable(value) else fields.script(name, value),
    **dict.fromkeys(("prepare_timeout", "setup_timeout", "verify_timeout"), config.seconds),
    **dict.fromkeys(("image", "verify_image"), config.image_name),
    **dict.fromkeys(("read_only", "artifacts"), fields.absolute_paths),
    **dict.fromkeys(("step_penalty", "time_penalty"), fields.penalty),
    **dict.fromkeys(("fail_to_pass", "pass_to_pass"), fields.test_names),
    "tags": config.texts,
    "limits": fields.limits,
    "allowed_domains": fields.domains,
    "env": fields.variables,
    "accounts": fields.accounts,
    "files": fields.files,
    "tests": fields.tests,
    "services": fields.services,
    "reward": fields.function,
    "weights": fields.weights,
    "protected": fields.path_patterns,
    "_conventions": lambda _, conventions: conventions,
    "dense": config.flag,
}
