"""The content-addressed cache of images.

files/DIGEST/    image.tar, and the forms that backends derive from it
images/ID.json   settings, and the digest of the files
sources/KEY.json which image a reference, a path or a build step last gave
blobs/DIGEST     layers as a registry sent them
"""

import contextvars
import dataclasses
import fcntl
import functools
import hashlib
import json
import logging
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from agentenv._filetree import FileTree, Node
from agentenv._mounts import mount_of
from agentenv._storage import OwnedDirectory, cache_directory, fingerprint, write_whole
from agentenv._workers import is_cancelled
from agentenv.errors import ImageError, UsageError
from agentenv.images.archives import spill, tar_chunks
from agentenv.images.image import CACHE, Image, Settings

MAX_AT_ONCE = 4  # pulls and builds, in one process

_has_turn = contextvars.ContextVar("has_turn", default=False)
logger = logging.getLogger("agentenv.images")

_HOSTS = b"127.0.0.1 localhost\n::1 localhost\n"


class Listing(NamedTuple):
    """One line of `agentenv image list`."""

    id: str
    source: str
    size: int


def folder(name: str) -> Path:
    return cache_directory(CACHE, name)


@contextmanager
def staging_directory() -> Iterator[Path]:
    """A place for what is not yet whole. While there is one, nothing is pruned."""
    with _locked(folder("files"), fcntl.LOCK_SH), OwnedDirectory(folder("files")) as directory:
        yield directory.path


@contextmanager
def _locked(directory: Path, how: int) -> Iterator[None]:
    fd = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, how)
        yield
    finally:
        os.close(fd)


def hold(image: Image, until: ExitStack) -> None:
    """Keep an image from being pruned."""
    until.enter_context(_locked(image.derived(""), fcntl.LOCK_SH))


def _description(image: Image) -> str:
    return json.dumps({"files": image.digest, "settings": dataclasses.asdict(image.settings)})


def id_of(image: Image) -> str:
    return "sha256:" + hashlib.sha256(_description(image).encode()).hexdigest()


def archive_of(digest: str) -> Path:
    return cache_directory(CACHE, "files", digest) / "image.tar"


def add(tree: FileTree, settings: Settings) -> Image:
    # Docker supplies this file when a container starts, so images lack it.
    hosts, etc = tree.get("/etc/hosts"), tree.get("/etc")
    if etc and etc.is_directory and not (hosts and hosts.size):
        tree.put("/etc/hosts", Node.file(_HOSTS))
    with staging_directory() as place:
        draft, digest = spill(tar_chunks(tree), place, "Storing the image")
        image = Image(digest, archive_of(digest), settings)
        if not image.source.exists():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.rename(image.source)
    return image


def with_id(image_id: str) -> Image | None:
    """The image whose id starts like this, if there is just one."""
    found = list(folder("images").glob(image_id.removeprefix("sha256:") + "*.json"))
    if len(found) != 1 or not (description := _read(found[0])):
        return None
    source = folder("files") / description["files"] / "image.tar"
    image = Image(description["files"], source, Settings.from_json(description["settings"]))
    return image if source.exists() else None


def _read(path: Path) -> Any:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())


def _note_of(key: object) -> Path:
    return folder("sources") / f"{fingerprint(key)}.json"


def recall(key: object, stamp: object = None) -> Image | None:
    note = _read(_note_of(key))
    return with_id(note["id"]) if note and note["stamp"] == fingerprint(stamp) else None


def remember(key: object, image: Image, *, stamp: object = None, label: str = "") -> Image:
    """With no label, the image is only a step on the way to another."""
    write_whole(folder("images") / f"{id_of(image)[7:]}.json", _description(image))
    note = {"id": id_of(image), "stamp": fingerprint(stamp), "label": label}
    write_whole(_note_of(key), json.dumps(note))
    return image


@contextmanager
def _in_turn() -> Iterator[None]:
    """Each env may want an image of its own, but only a few are made at once, with their bases."""
    if _has_turn.get():
        yield
        return
    with _turns(os.getpid()):
        if is_cancelled():
            raise UsageError("The env that wanted this image is closed")
        token = _has_turn.set(True)
        try:
            yield
        finally:
            _has_turn.reset(token)


@functools.cache
def _turns(pid: int) -> threading.Semaphore:
    return threading.Semaphore(MAX_AT_ONCE)


def cached(
    key: object,
    make: Callable[[], Image],
    *,
    stamp: object = None,
    label: str = "",
    refresh: bool = False,
) -> Image:
    """The image that `key` last gave, unless its stamp has changed. One process makes it."""
    if not refresh and (image := recall(key, stamp)):
        return image
    with _in_turn(), staging_directory(), _note_of(key).with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not refresh and (image := recall(key, stamp)):
            return image
        if label not in ("", "minimal"):
            logger.info("Getting the image %r into the cache. This can take minutes.", label)
        return remember(key, make(), stamp=stamp, label=label)


def listings() -> list[Listing]:
    notes = filter(None, map(_read, folder("sources").glob("*.json")))
    found = [(note, with_id(note["id"])) for note in notes if note["label"]]
    rows = {
        Listing(n["id"], n["label"], image.source.stat().st_size) for n, image in found if image
    }
    return sorted(rows, key=lambda row: row.source)


def prune(keep: Collection[str], remove_tree: Callable[[Path], None]) -> list[str]:
    """Delete all but the images with these ids and those in use. Returns the deleted digests."""
    if (mount := mount_of(folder("files"))).may_be_shared:
        raise ImageError(
            f"The cache is on {mount.kind}, where we cannot tell which images other hosts are "
            f"using. Once no job runs, delete {folder('files').parent} instead."
        )
    removed = []
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(folder("files"), fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise ImageError("An image is being built: prune once that has ended") from None
        kept = {image.digest for image in map(with_id, keep) if image}
        bin_ = stack.enter_context(OwnedDirectory(folder("files"), remove_tree)).path
        for files in folder("files").iterdir():
            if files.name not in kept and not files.name.startswith(OwnedDirectory.PREFIX):
                with suppress(BlockingIOError), _locked(files, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    files.rename(bin_ / files.name)  # at once, so that no half of it is ever used
                    removed.append(files.name)

        shutil.rmtree(folder("blobs"))
        for path in folder("images").glob("*.json"):
            if not with_id(path.stem):
                path.unlink()
        for path in folder("sources").glob("*.*"):
            if not ((note := _read(path)) and with_id(note["id"])):
                path.unlink()
    return removed
