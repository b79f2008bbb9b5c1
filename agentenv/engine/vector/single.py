"""An engine of one env, as a `gymnasium.Env`."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import gymnasium

from agentenv._host import config
from agentenv._host.config import StrPath
from agentenv.engine.engine import Engine
from agentenv.engine.episode_ids import check_episode_id
from agentenv.engine.family import Family
from agentenv.engine.info_buffer import Info
from agentenv.engine.options import EnvOptions
from agentenv.engine.request import Start
from agentenv.engine.saving.load import load
from agentenv.engine.saving.save import save
from agentenv.engine.seeds import MAX_SEED
from agentenv.engine.vector.time_limit import time_limit_around
from agentenv.errors import ArgumentTypeError
from agentenv.sandbox.base import EpisodeSandbox
from agentenv.tasks.task import Task

RENDER_FPS = 2


def read_reset_options(options: Mapping[str, Any] | None, known: list[str]) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ArgumentTypeError(f"options must be a dict, not {options!r:.80}")
    for key in options or ():
        config.one_of("reset option", key, known)
    return options or {}


def check_seed(seed: Any) -> int | None:
    return None if seed is None else config.whole_number("seed", seed, 0, MAX_SEED)


def read_start(engine: Engine, seed: Any, options: Mapping[str, Any] | None) -> Start:
    """Check the arguments of a single env's reset."""
    chosen = read_reset_options(options, ["task", "episode_id"])
    seed, wanted = check_seed(seed), chosen.get("task")
    task = None if wanted is None else engine.options.find_task(wanted)
    return Start(seed, task, check_episode_id(chosen.get("episode_id")))


def engine_of(env: Any) -> Engine:
    """Of one of our envs or vector envs, under any wrappers."""
    engine: Engine = env.unwrapped._engine  # noqa: SLF001 (kept off the public classes)
    return engine


class MachineEnv(gymnasium.Env[Any, Any]):
    """An env on a machine of its own. A subclass names its family."""

    family: type[Family]
    metadata = {"render_modes": ["rgb_array"], "render_fps": RENDER_FPS}  # noqa: RUF012

    def __init__(self, **arguments: Any) -> None:
        self._open(arguments, None)

    def _open(self, arguments: Mapping[str, Any], like: Engine | None) -> Self:
        tasks = like.options.tasks if like else None
        options = EnvOptions.take_from(self.family, arguments, {}, tasks)
        self.observation_space = options.family.observation_space
        self.action_space = options.family.action_space
        self.render_mode = options.render_mode
        if not options.family.frame_shape:
            self.metadata = {"render_modes": []}
        self._engine = Engine(1, options, like=like)
        return self

    @property
    def backend(self) -> str:
        """Either "firecracker" or "namespace"."""
        return self._engine.backend

    @property
    def sandbox(self) -> EpisodeSandbox:
        """The current episode's machine, with exactly its policy's powers."""
        return self._engine.sandbox(0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """Start an episode on a clean machine.

        Options:
            task: A Task, or a task's name.
            episode_id: This episode's id. The default is unique.
        """
        start = read_start(self._engine, seed, options)
        super().reset(seed=start.seed)
        self._engine.reset({0: start})
        if limit := time_limit_around(self):
            self._engine.limit_steps(0, limit)
        return self._engine.buffer.observation(0), self._engine.buffer.info(0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        self._engine.send([0], [action])
        self._engine.wait(1)
        return self._engine.buffer.take_step(0)

    def save(self, url: StrPath, *, state: Any = None, name: str = "") -> None:
        """Store the episode, as a vector env's `save` does. Give each env its own `name`."""
        save(self._engine, url, name, {0: state})

    def load(
        self, url: StrPath, *, tasks: Iterable[Task] | None = None, name: str = ""
    ) -> tuple[Any, Info]:
        """In place of `reset`, as a vector env's `load` is."""
        loaded = load(self._engine, url, name, None, tasks, continues_ids=False)[0]
        return self._engine.buffer.observation(0), self._engine.buffer.info(0) | loaded._asdict()

    def render(self) -> Any:
        return self._engine.buffer.frame(0) if self.render_mode else None

    def close(self) -> None:
        self._engine.close()


def open_like(env: MachineEnv, arguments: Mapping[str, Any]) -> MachineEnv:
    """Another env from the same arguments, which shares that one's tasks and reward workers."""
    other: MachineEnv = object.__new__(type(env))._open(arguments, engine_of(env))  # noqa: SLF001
    other.spec = env.spec
    return other


def end_with_next_step(env: MachineEnv, later: int = 0) -> None:
    """That step, or one so many `later`, is the last and is graded, whatever its action does."""
    engine = engine_of(env)
    engine.limit_steps(0, int(engine.table.steps[0]) + 1 + later)


def last_actions(env: MachineEnv) -> list[str]:
    """To grade the work as it stands: one for each step left, even if `submit` is broken."""
    episode = engine_of(env).episode(0)
    later = len(episode.spec.next_steps) - len(episode.step_grades)
    end_with_next_step(env, later)
    return ["submit"] * (1 + later)
