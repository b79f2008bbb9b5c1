"""Turns OCI and Docker images into ours, wherever their blobs come from."""

import collections
import dataclasses
import hashlib
import json
import platform
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from agentenv._host.filetree import FileTree, Node
from agentenv._host.threads import Future, in_daemon_thread, read_ahead
from agentenv.errors import ImageError
from agentenv.images.cache import remote, store
from agentenv.images.cache.draft import Draft
from agentenv.images.formats.archives import DAMAGE, Member, add_members, decompressed, reading
from agentenv.images.image import Image, Settings
from agentenv.images.progress import byte_bar

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
MAX_JSON_BYTES = 8 << 20
MAX_LAYERS = 256
LAYERS_AT_ONCE = 3  # of one image

Descriptor = Mapping[str, Any]
Fetch = Callable[[Descriptor], Generator[bytes, None, None]]  # gives a blob, unchecked

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_MAX_INDEX_DEPTH = 4
_NAME_KEY = "org.opencontainers.image.ref.name"


class _Blob(NamedTuple):
    """A layer's archive, of which nothing is fetched until it is read."""

    chunks: Generator[bytes, None, None]
    size: int | None


def split_digest(digest: str) -> tuple[str, str]:
    """Digests become file names, so nothing else may pass for one."""
    if not _DIGEST.fullmatch(digest):
        raise ImageError(f"{digest!r:.100} is no SHA-256 or SHA-512 digest")
    algorithm, _, value = digest.partition(":")
    return algorithm, value


def checked(chunks: Iterable[bytes], descriptor: Descriptor) -> Iterator[bytes]:
    """The same chunks, and then an error if they are not the blob's."""
    digest, size = descriptor["digest"], 0
    algorithm, expected = split_digest(digest)
    hashed = hashlib.new(algorithm)
    for chunk in chunks:
        hashed.update(chunk)
        size += len(chunk)
        yield chunk
    if size < descriptor.get("size", size):
        raise ImageError(f"The blob {digest} is cut short: {size} bytes of {descriptor['size']}")
    if (actual := hashed.hexdigest()) != expected:
        raise ImageError(f"The blob {digest} was altered: its content has the digest {actual}")


@contextmanager
def well_formed(what: object) -> Iterator[None]:
    """Other people's JSON can have any shape."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ImageError(f"{what} is malformed: {type(error).__name__}: {error}") from error


def _load(chunks: Iterable[bytes]) -> Any:
    data = bytearray()
    for chunk in chunks:
        if len(data := data + chunk) > MAX_JSON_BYTES:
            raise ImageError(f"A manifest or configuration is over {MAX_JSON_BYTES >> 20} MiB")
    return json.loads(data)


def choose_manifest(manifests: Sequence[Descriptor]) -> Descriptor:
    """The first for this host. One that names no platform is a last resort."""
    platforms = [
        f"{p['os']}/{p['architecture']}" if (p := m.get("platform")) else "" for m in manifests
    ]
    for wanted in (f"linux/{ARCHITECTURE}", ""):
        if wanted in platforms:
            return manifests[platforms.index(wanted)]
    offered = ", ".join(sorted(set(platforms))) or "nothing"
    raise ImageError(f"This host needs linux/{ARCHITECTURE}, and the image offers {offered}")


def from_manifest(manifest: Any, fetch: Fetch) -> Image:
    """`manifest` may be an index."""

    def read(descriptor: Descriptor) -> Generator[bytes, None, None]:
        with closing(fetch(descriptor)) as chunks:
            yield from checked(chunks, descriptor)

    for _ in range(_MAX_INDEX_DEPTH):
        if "manifests" in manifest:
            manifest = _load(read(choose_manifest(manifest["manifests"])))
    if manifest.get("schemaVersion") == 1:
        raise ImageError("The image has Docker's obsolete schema 1")
    blobs = [_Blob(read(descriptor), descriptor.get("size")) for descriptor in manifest["layers"]]
    return _assemble(_load(read(manifest["config"])), blobs)


def _assemble(configuration: Any, blobs: Sequence[_Blob]) -> Image:
    """Each stack of layers from the lowest up is cached as a step, so only the rest is read."""
    built_for = (
        f"{configuration.get('os') or 'linux'}/{configuration.get('architecture') or ARCHITECTURE}"
    )
    if built_for != f"linux/{ARCHITECTURE}":
        raise ImageError(f"This host needs linux/{ARCHITECTURE}, and the image is for {built_for}")
    diff_ids = configuration["rootfs"]["diff_ids"] or []
    if not len(diff_ids) == len(blobs) <= MAX_LAYERS:
        raise ImageError(
            f"The image has {len(blobs)} layers and {len(diff_ids)} digests; {MAX_LAYERS} at most"
        )
    settings, is_given_up = _settings(configuration.get("config") or {}), threading.Event()
    stacks: list[Future[Image]] = []

    def add_layer(number: int) -> Image:
        with Draft() as draft:
            members = _read_layer(draft, blobs[number], diff_ids[number], number, is_given_up)
            base = stacks[number - 1].result() if number else None
            add_members(tree := draft.start_from(base), members, is_layer=True)
            return draft.commit(tree)

    def stack_up_to(number: int) -> Image:
        key, make = ("layers", diff_ids[: number + 1]), partial(add_layer, number)
        return store.cached(key, lambda: remote.take_or_make(lambda: key, make))

    try:
        for number in range(len(blobs)):
            if number >= LAYERS_AT_ONCE:
                stacks[number - LAYERS_AT_ONCE].result()
            stacks.append(in_daemon_thread(stack_up_to, number))
        images = [stack.result() for stack in stacks]
    finally:
        is_given_up.set()
        for stack in stacks:
            stack.wait()
    return dataclasses.replace(images[-1] if images else store.empty(), settings=settings)


def _read_layer(
    draft: Draft, blob: _Blob, diff_id: str, number: int, is_given_up: threading.Event
) -> list[Member]:
    def watched() -> Generator[bytes, None, None]:
        with byte_bar(f"Layer {number + 1}", blob.size) as bar, closing(blob.chunks):
            for chunk in blob.chunks:
                if is_given_up.is_set():
                    raise ImageError("Another layer has failed")
                bar.update(len(chunk))
                yield chunk

    with (
        closing(watched()) as stored,
        reading(f"Layer {number + 1}"),
        closing(read_ahead(checked(decompressed(stored), {"digest": diff_id}))) as plain,
    ):
        try:
            members = draft.read_archive(plain)
            _drain(plain)
        except DAMAGE:  # A wrong digest says more.
            with suppress(*DAMAGE):
                _drain(plain)
            _drain(stored)
            raise
        _drain(stored)
    return members


def _drain(chunks: Iterator[bytes]) -> None:
    """They are checked at their end."""
    collections.deque(chunks, maxlen=0)


def _settings(table: Any) -> Settings:
    def words(value: Any) -> tuple[str, ...]:
        return tuple(map(str, value or ()))

    shell = words(table.get("Shell"))
    kind, *test = words((table.get("Healthcheck") or {}).get("Test")) or ["NONE"]
    return Settings(
        env=words(table.get("Env")),
        workdir=str(table.get("WorkingDir") or ""),
        user=str(table.get("User") or ""),
        shell=shell,
        entrypoint=words(table.get("Entrypoint")),
        cmd=words(table.get("Cmd")),
        healthcheck=(*(shell or ("/bin/sh", "-c")), *test) if kind == "CMD-SHELL" else tuple(test),
    )


def is_packaged(root: Node) -> bool:
    """Whether these files are an OCI layout or what `docker save` writes, and not a root."""
    names = root.children.keys()
    return "oci-layout" in names or ("manifest.json" in names and not names & {"bin", "usr"})


def from_package(files: FileTree, tag: str) -> Image:
    def read(name: str) -> Generator[bytes, None, None]:
        if not (node := files.get(name)) or not node.is_file:
            raise ImageError(f"The image lacks its file {name!r:.100}")
        yield from node.chunks()

    def fetch(descriptor: Descriptor) -> Generator[bytes, None, None]:
        return read("/".join(["blobs", *split_digest(descriptor["digest"])]))

    if files.get("manifest.json"):
        saved = _load(read("manifest.json"))
        image = _choose_tag([(each.get("RepoTags") or [""], each) for each in saved], tag)[0]
        blobs = [_Blob(read(name), None) for name in image["Layers"]]
        return _assemble(_load(read(image["Config"])), blobs)
    index = _load(read("index.json"))["manifests"]
    tagged = [([(each.get("annotations") or {}).get(_NAME_KEY, "")], each) for each in index]
    return from_manifest({"manifests": _choose_tag(tagged, tag)}, fetch)


def _choose_tag(images: list[tuple[list[str], Any]], tag: str) -> list[Any]:
    def has_tag(names: list[str]) -> bool:
        return any(
            tag in (name, name.rpartition(":")[2], name.rpartition("/")[2]) for name in names
        )

    choices = sorted({name for names, _ in images for name in names})
    if tag:
        images = [(names, image) for names, image in images if has_tag(names)]
    if not images or len({tuple(names) for names, _ in images}) > 1:
        raise ImageError(f"Choose an image with PATH#TAG. The tags are: {', '.join(choices)}")
    return [image for _, image in images]
