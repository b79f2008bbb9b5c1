"""An image is a tar archive that records owners. Each backend derives its own form from it."""

import dataclasses
from pathlib import Path

from agentenv._storage import build_once, cache_directory, file_stamp, fingerprint, sha256_of
from agentenv.config import one_of
from agentenv.errors import ArgumentError, host_errors
from agentenv.images import minimal, squashfs

# The folder's name is the version of the cache's layout.
_CACHE = "images-1"


@dataclasses.dataclass(frozen=True)
class Image:
    digest: str
    source: Path = dataclasses.field(compare=False)
    is_disk: bool = False  # a user's own file system image, which only Firecracker can use
    default_mem_size_mib: int = dataclasses.field(default=1024, compare=False)

    def derived(self, name: str) -> Path:
        """Where a form of this image belongs in the cache."""
        return cache_directory(_CACHE, self.digest) / name

    def disk(self) -> Path:
        if self.is_disk:
            return self.source
        return build_once(self.derived("squashfs"), lambda to: squashfs.convert(self.source, to))


def named_image(name: str) -> Image:
    one_of("image", name, ["minimal"])
    with host_errors("build the minimal image"):
        folder = cache_directory(_CACHE) / f"minimal-{minimal.host_fingerprint()}"
        build_once(folder, _build_minimal)
        digest = (folder / "sha256").read_text()
    return Image(digest, folder / "image.tar", default_mem_size_mib=256)


def _build_minimal(folder: Path) -> None:
    folder.mkdir()
    minimal.assemble(folder / "image.tar")
    (folder / "sha256").write_text(sha256_of(folder / "image.tar"))


def disk_image(path: Path) -> Image:
    if not path.is_file():
        raise ArgumentError(f"rootfs {path} is not a file")
    return Image(fingerprint(file_stamp(path), path.stat().st_mtime_ns), path, is_disk=True)
