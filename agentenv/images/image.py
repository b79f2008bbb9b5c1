"""An image is a list of layers, and the settings that it runs with."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from agentenv._host.storage import file_stamp, fingerprint
from agentenv.errors import ArgumentError


@dataclasses.dataclass(frozen=True)
class Settings:
    """What an image says about running it, as in a Dockerfile."""

    env: tuple[str, ...] = ()  # each NAME=VALUE
    workdir: str = ""
    user: str = ""
    shell: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    healthcheck: tuple[str, ...] = ()
    mem_size_mib: int = 1024

    @classmethod
    def from_json(cls, table: Mapping[str, Any]) -> Self:
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in table.items()}
        return cls(**fields)

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, _, value in (each.partition("=") for each in self.env)}


@dataclasses.dataclass(frozen=True)
class Image:
    """Only a description: its layers stay in the cache for no longer than a `Lease` holds them."""

    digest: str  # of its files
    layers: tuple[str, ...] = ()  # their digests, from the lowest up
    settings: Settings = Settings()
    # In place of layers, a file system image, which only Firecracker can use.
    disk: Path | None = dataclasses.field(default=None, compare=False)
    # Gets it anew once it has been evicted. A build may then give other layers.
    make_again: Callable[[], "Image"] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )

    @classmethod
    def of(cls, layers: Iterable[str], settings: Settings) -> Self:
        layers = tuple(layers)
        return cls(hashlib.sha256(" ".join(layers).encode()).hexdigest(), layers, settings)

    @property
    def id(self) -> str:
        description = {"files": self.digest, "settings": dataclasses.asdict(self.settings)}
        return "sha256:" + hashlib.sha256(json.dumps(description).encode()).hexdigest()


def disk_image(path: Path) -> Image:
    if not path.is_file():
        raise ArgumentError(f"rootfs {path} is not a file")
    return Image(fingerprint(file_stamp(path), path.stat().st_mtime_ns), disk=path)
