"""An image is a tar archive that records owners. Each backend derives its own form from it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from agentenv._storage import build_once, cache_directory, file_stamp, fingerprint
from agentenv.errors import ArgumentError
from agentenv.images import squashfs

# The folder's name is the version of the cache's layout.
CACHE = "images-1"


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
    """A root file system in the cache, with its settings."""

    digest: str  # of its files
    source: Path = dataclasses.field(compare=False)
    settings: Settings = Settings()
    is_disk: bool = False  # a user's own file system image, which only Firecracker can use

    def derived(self, name: str) -> Path:
        """Where a form of this image belongs in the cache."""
        return cache_directory(CACHE, "files", self.digest) / name

    def disk(self) -> Path:
        if self.is_disk:
            return self.source
        return build_once(self.derived("squashfs"), lambda to: squashfs.convert(self.source, to))


def disk_image(path: Path) -> Image:
    if not path.is_file():
        raise ArgumentError(f"rootfs {path} is not a file")
    return Image(fingerprint(file_stamp(path), path.stat().st_mtime_ns), path, is_disk=True)
