"""What passes between the trainer and a node."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from agentenv.distributed.node_sandboxes import MachineFacts
from agentenv.engine.info_buffer import Info, StepResult
from agentenv.engine.request import EpisodeRequest
from agentenv.errors import AgentEnvError
from agentenv.tasks.task import Task

VOLUME_SOURCES = "volume sources"  # among a packed task's fields: by container and number


class BlobRef(NamedTuple):
    """A file or folder of the trainer's host, known by its archive's hash."""

    digest: str


class PackedTask(NamedTuple):
    """`task` lacks the `fields` that named things on the trainer's host. They hold blob refs,
    and the ids of images."""

    task: Task
    fields: Mapping[str, Any]
    error: AgentEnvError | None = None
    next_steps: tuple["PackedTask", ...] = ()


class StartEpisode(NamedTuple):
    """An explicit task travels apart, with a number by which the node knows it again."""

    request: EpisodeRequest
    explicit: tuple[int, PackedTask] | None
    episode_id: str


class Prefetch(NamedTuple):
    """Warm a spare for this episode, or a clean one."""

    request: EpisodeRequest | None


class TakeStep(NamedTuple):
    """An encoded action."""

    line: str
    age_ms: int  # The episode's clock is the trainer's.


class Vacate(NamedTuple):
    """The env's episode is dropped, with its spare if it has moved to another node."""

    has_moved: bool


Command = StartEpisode | Prefetch | TakeStep | Vacate


class StepReport(NamedTuple):
    """The answer to a `StartEpisode` or a `TakeStep`."""

    env_id: int
    observation: Any
    info: Info
    result: StepResult
    instruction: str | None = None  # at the start of an episode
    start_error: BaseException | None = None
    frame: Any = None  # for `render`
    age_ms: int = 0  # of the episode, less what its machine has waited
    machine: MachineFacts | None = None  # if it has one: at its start, its end, or a task's step
