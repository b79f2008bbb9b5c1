"""How images are named in registries."""

import re
from typing import NamedTuple, Self

DOCKER_HUB = "docker.io"

_REFERENCE = re.compile(
    r"(?:(?P<registry>localhost|[\w.-]+\.[\w-]+|(?:[\w.-]+|\[[0-9a-f:]+\]):\d+)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._/-]{0,254})(?::(?P<tag>\w[\w.-]{0,127}))?"
    r"(?:@(?P<digest>\w+:[0-9a-f]+))?",
    re.ASCII,
)


class Reference(NamedTuple):
    """An image's name in a registry."""

    registry: str
    repository: str
    version: str  # a tag or a digest

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if len(text) > 1024 or ".." in text or not (match := _REFERENCE.fullmatch(text)):
            return None
        registry, repository = match["registry"] or DOCKER_HUB, match["repository"]
        registry = DOCKER_HUB if registry == f"index.{DOCKER_HUB}" else registry
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, match["digest"] or match["tag"] or "latest")

    def __str__(self) -> str:
        name = f"{self.registry}/{self.repository}".removeprefix(f"{DOCKER_HUB}/")
        return name.removeprefix("library/") + ("@" if ":" in self.version else ":") + self.version
