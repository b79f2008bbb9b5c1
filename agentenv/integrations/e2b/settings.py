"""What the operator decides."""

import dataclasses

from agentenv._host.config import VmConfig
from agentenv._host.network_rules import Rules


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags of `agentenv serve --api e2b`, checked."""

    key: str = dataclasses.field(repr=False)
    backend: str
    machine: VmConfig
    network: Rules
    registries: frozenset[str]
    image_metadata: str  # the key under which a client may name an image
    max_sandboxes: int
    min_free_mib: int
    warm: int
