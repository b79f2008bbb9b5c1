"""What passes between the trainer and a node."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from agentenv.errors import AgentEnvError
from agentenv.images.image import Settings
from agentenv.tasks.task import Task
from agentenv.vector.ledger import Ending, Info
from agentenv.vector.seeds import Seeds


class Parcel(NamedTuple):
    """An image, or else a file or folder of the trainer's host, known by its archive's hash."""

    digest: str
    settings: Settings | None = None


class PackedTask(NamedTuple):
    """`task` lacks the `fields` that named things on the trainer's host. They hold parcels."""

    task: Task
    fields: Mapping[str, Any]
    problem: AgentEnvError | None = None


@dataclasses.dataclass
class Orders:
    vacate: list[int] = dataclasses.field(default_factory=list)
    restart: dict[int, Seeds] = dataclasses.field(default_factory=dict)
    step: dict[int, str] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.vacate or self.restart or self.step)


class Report(NamedTuple):
    row: int
    observation: Any
    info: Info
    ending: Ending | None = None
    instruction: str | None = None  # at the start of an episode
    frame: Any = None  # for `render`
