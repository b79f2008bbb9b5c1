"""What a build is told."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from agentenv.network.rules import Allowlist


@dataclasses.dataclass(frozen=True)
class BuildOptions:
    """The machine that runs a build's steps, and what `docker build` takes as flags."""

    backend: str
    kernel_image: Path | None = None
    network: Allowlist | None = None
    mem_size_mib: int = 2048
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)
    jailer: int = 0
    target: str = ""
    context: Path | None = None
    refresh: bool = False  # pull and run again, whatever is cached
    within: tuple[Path, ...] = ()  # the builds that this one is part of
