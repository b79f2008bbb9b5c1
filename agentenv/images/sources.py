"""Images that need no build: `minimal`, a registry's, a folder or an archive."""

import os
from contextlib import closing
from pathlib import Path

from agentenv._host import config
from agentenv._host.filetree import FileTree
from agentenv._host.storage import fingerprint
from agentenv.errors import ImageError
from agentenv.images import minimal, oci
from agentenv.images.cache import store
from agentenv.images.cache.staging import Staging
from agentenv.images.formats.archives import plain_tar, read_host_path, read_tar, reading
from agentenv.images.image import Image, Settings
from agentenv.images.recipe import image_recipes
from agentenv.images.reference import Reference


def as_docker_means_it(name: str) -> str:
    """For a name that may come from anyone: never a path of this host, and `python` is Docker's."""
    if config.is_image_path(name):
        raise ImageError(f"{name!r:.80} is a path: name that image with `agentenv image alias`")
    return f"{name}:latest" if name in ("minimal", *image_recipes()) else name


def minimal_image() -> Image:
    def make() -> Image:
        return store.add(minimal.assemble(), Settings(mem_size_mib=256))

    return store.cached("minimal", make, stamp=minimal.host_fingerprint(), label="minimal")


def pull(reference: Reference, *, refresh: bool) -> Image:
    def make() -> Image:
        from agentenv.images.registry.client import Session  # urllib3 is slow to import.

        with oci.well_formed("The registry's answer"), closing(Session(reference)) as session:
            return oci.from_manifest(session.manifest(), session.chunks)

    return store.cached(tuple(reference), make, label=str(reference), refresh=refresh)


def import_path(path: Path, tag: str, *, refresh: bool) -> Image:
    """A root file system or a packaged image, of which `tag` picks one."""
    # A folder of ours was not unpacked by root, so its owners mean nothing.
    root = read_host_path(path, keep_owners=path.stat().st_uid == 0)
    files = [os.path.join(path, name[1:]).rstrip("/") for name, _ in root.walk()]
    stamp = fingerprint([(name, *_stamp(os.lstat(name))) for name in files], _stamp(path.stat()))

    def make() -> Image:
        with Staging() as staging, reading(path), oci.well_formed(path):
            tree = FileTree(root) if root.is_directory else read_tar(plain_tar(path, staging.path))
            if oci.is_packaged(tree.root):
                return oci.from_package(tree, tag)
            return store.add(tree, Settings())

    label = f"{path}#{tag}".removesuffix("#")
    return store.cached(label, make, stamp=stamp, label=label, origin=path, refresh=refresh)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns
