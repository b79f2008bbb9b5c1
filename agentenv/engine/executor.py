"""What the engine needs of the place where its machines run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from agentenv._core import SlotTable
from agentenv.engine.info_buffer import StepResult
from agentenv.engine.observation_buffer import Buffer
from agentenv.engine.request import EpisodeRequest
from agentenv.machines.parts import Chunk
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.sandbox.base import EpisodeSandbox
from agentenv.sandbox.saving.items import Incoming, Item
from agentenv.tasks.task import Task


class Checkpoint(NamedTuple):
    """An episode at one moment, from which envs can go on."""

    request: EpisodeRequest
    steps: int
    age_ms: int
    content: Any  # the executor's
    is_over: bool = False


class Captures(Protocol):
    """Envs' episodes and groups' starts, whose data can be had until it is closed."""

    items: dict[int | Group, Item]  # A group's start may be gone.
    errors: dict[int, Exception]  # why an episode is not among them

    def read(self, chunks: Sequence[Chunk]) -> list[bytes]:
        """Each compressed."""

    def hold_layer(self, digest: str) -> None:
        """In this host's cache."""

    def close(self) -> None: ...


class Revival(NamedTuple):
    """A saved episode. Its checkpoint's content is an `Item`."""

    checkpoint: Checkpoint
    episode_id: str

    def with_task(self, task: Task | None) -> "Revival":
        request = self.checkpoint.request._replace(task=task)
        return Revival(self.checkpoint._replace(request=request), self.episode_id)


class Executor(Protocol):
    """Runs episodes, on this host or on Ray. Only forking, saving, loading and `close` block.

    Actions reach it through its table, to which it posts an event when it has something to collect.
    """

    backend: str

    @property
    def table(self) -> SlotTable: ...

    @property
    def buffer(self) -> Buffer: ...

    def start(self, env_id: int, request: EpisodeRequest, episode_id: str) -> None:
        """Replace the env's episode."""

    def prefetch(self, env_id: int, request: EpisodeRequest | None) -> None:
        """Get ahead with the env's next episode, or with any, if that is unknown."""

    def fetch_images(self, env_id: int, request: EpisodeRequest) -> None:
        """Like `prefetch`, but start no machine."""

    def drop(self, env_id: int) -> None:
        """End the env's episode, with whatever it has under way."""

    def collect(self, env_id: int) -> StepResult | None:
        """Put a finished start or step in the buffer. After an interrupt it is asked again."""

    def start_error(self, env_id: int) -> BaseException | None:
        """Why the episode did not start. Its first step is then a fault."""

    def sandbox(self, env_id: int) -> EpisodeSandbox:
        """Of an episode that has started."""

    def checkpoint(self, env_id: int, drop_processes: bool) -> Any:
        """The episode at this moment, for `clone`."""

    def clone(self, checkpoint: Any, episode_ids: Mapping[int, str]) -> None:
        """Start a copy for each env, under its new id. If this raises, they are as before."""

    def capture(self, env_ids: Sequence[int], groups: Sequence[Group]) -> Captures:
        """For a save. These envs wait for an action, or their episodes are over."""

    def revive(
        self, revivals: Mapping[int, Revival], starts: Mapping[Group, Item], incoming: Incoming
    ) -> dict[int, Any]:
        """Like `clone`. Returns each env's checkpoint, or the error by which its machine refused
        what the policy had left. The groups' members will get those `starts`."""

    def adopt_clone(self, env_id: int, checkpoint: Any) -> None:
        """Replace the env's episode by its copy."""

    def close(self) -> None: ...
