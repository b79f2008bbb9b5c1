"""Turns what a user calls an image into one in the cache."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from agentenv import config
from agentenv._filetree import FileTree
from agentenv._storage import fingerprint
from agentenv.errors import ArgumentError, ImageError, host_errors
from agentenv.images import minimal, oci, store
from agentenv.images.aliases import follow_aliases
from agentenv.images.archives import plain_tar, read_host_path, read_tar, reading
from agentenv.images.bootstrap import bootstrap
from agentenv.images.image import Image, Settings
from agentenv.images.recipe import image_recipes
from agentenv.images.registry import Reference, pull
from agentenv.network.rules import Allowlist

DOCKERFILE_NAMES = ("Dockerfile", "Containerfile")

_ID = re.compile(r"sha256:[0-9a-f]{8,64}")


@dataclasses.dataclass(frozen=True)
class BuildOptions:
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


# Dockerfiles and recipes need machines, which stand above this layer. `builder` fills this in.
builders: list[Callable[[Path, BuildOptions], Image]] = []


def as_docker_means_it(name: str) -> str:
    """For a name that may come from anyone: never a path of this host, and `python` is Docker's."""
    if config.is_image_path(name):
        raise ImageError(f"{name!r:.80} is a path: name that image with `agentenv image alias`")
    return f"{name}:latest" if name in ("minimal", *image_recipes()) else name


def find_image(name: str, options: BuildOptions) -> Image:
    source = follow_aliases(name)
    try:
        with host_errors(f"get the image {name}"):
            return _find(source, options)
    except ImageError as error:
        raise ImageError(f"Image {name}: {error}") from error.__cause__


def _find(source: str, options: BuildOptions) -> Image:
    recipe = source.removeprefix("agentenv/")
    if recipe == "minimal":
        return minimal_image()
    if recipe in image_recipes():
        return builders[0](image_recipes()[recipe], options)
    if config.is_image_path(source):
        return _from_path(source, options)
    if source.partition(":")[0] == "debootstrap":
        return bootstrap(source.partition(":")[2], refresh=options.refresh)
    if _ID.fullmatch(source):
        if image := store.with_id(source):
            return image
        raise ImageError(f"the cache holds no image with the id {source}")
    if not (reference := Reference.parse(source)):
        raise ArgumentError(f"The image {source!r:.100} is neither a reference nor a path")
    try:
        return store.cached(
            tuple(reference), lambda: pull(reference), label=str(reference), refresh=options.refresh
        )
    except ImageError as error:
        raise ImageError(f"{error}{_hint(source)}") from error.__cause__


def _hint(source: str) -> str:
    if os.path.exists(source):
        return f" For the file or folder of that name, write ./{source}."
    nearest = config.nearest(source, ["minimal", *image_recipes()]) if source.isalpha() else None
    return f" Did you mean {nearest!r}?" if nearest else ""


def minimal_image() -> Image:
    def make() -> Image:
        return store.add(minimal.assemble(), Settings(mem_size_mib=256))

    return store.cached("minimal", make, stamp=minimal.host_fingerprint(), label="minimal")


def _from_path(source: str, options: BuildOptions) -> Image:
    path, tag = Path(os.path.expanduser(source)).absolute(), ""
    if not path.exists() and "#" in source:
        path, tag = (
            Path(os.path.expanduser(source.rpartition("#")[0])).absolute(),
            source.rpartition("#")[2],
        )
    if not path.exists():
        raise ImageError(f"{path} does not exist")
    path = next((path / name for name in DOCKERFILE_NAMES if (path / name).is_file()), path)
    if path.is_file() and re.search(r"(?i)(docker|container)file|\.(toml|ya?ml)$", path.name):
        return builders[0](path, dataclasses.replace(options, target=tag or options.target))

    # A folder of ours was not unpacked by root, so its owners mean nothing.
    root = read_host_path(path, keep_owners=path.stat().st_uid == 0)
    files = [os.path.join(path, name[1:]).rstrip("/") for name, _ in root.walk()]
    stamp = fingerprint([(name, *_stamp(os.lstat(name))) for name in files], _stamp(path.stat()))

    def make() -> Image:
        with store.staging_directory() as place, reading(path), oci.well_formed(path):
            tree = FileTree()
            if root.is_directory:
                tree.root = root
            else:
                tree = read_tar(plain_tar(path, place))
            if oci.is_packaged(tree.root):
                return oci.from_package(tree, tag, place)
            return store.add(tree, Settings())

    label = f"{path}#{tag}".removesuffix("#")
    return store.cached(label, make, stamp=stamp, label=label, refresh=options.refresh)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns
