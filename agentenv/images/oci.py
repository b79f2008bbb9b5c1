"""Turns OCI and Docker images into ours, wherever their blobs come from."""

import hashlib
import json
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agentenv._filetree import FileTree, Node
from agentenv.errors import ImageError
from agentenv.images import store
from agentenv.images.archives import add_tar, decompressed, reading, spill
from agentenv.images.image import Image, Settings

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
MAX_JSON_BYTES = 8 << 20
MAX_LAYERS = 256

Descriptor = Mapping[str, Any]
Fetch = Callable[[Descriptor], Path]  # gives a blob, checked against its digest

_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_MAX_INDEX_DEPTH = 4
_NAME_KEY = "org.opencontainers.image.ref.name"


def split_digest(digest: str) -> tuple[str, str]:
    """Digests become file names, so nothing else may pass for one."""
    if not _DIGEST.fullmatch(digest):
        raise ImageError(f"{digest!r:.100} is no SHA-256 or SHA-512 digest")
    algorithm, _, value = digest.partition(":")
    return algorithm, value


def check_blob(path: Path, descriptor: Descriptor) -> Path:
    digest, size = descriptor["digest"], path.stat().st_size
    algorithm, expected = split_digest(digest)
    if size < descriptor.get("size", size):
        raise ImageError(f"The blob {digest} is cut short: {size} bytes of {descriptor['size']}")
    with path.open("rb") as file:
        if (actual := hashlib.file_digest(file, algorithm).hexdigest()) != expected:
            raise ImageError(f"The blob {digest} was altered: its content has the digest {actual}")
    return path


@contextmanager
def well_formed(what: object) -> Iterator[None]:
    """Other people's JSON can have any shape."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ImageError(f"{what} is malformed: {type(error).__name__}: {error}") from error


def _load(path: Path) -> Any:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ImageError(f"A manifest or configuration is larger than {MAX_JSON_BYTES >> 20} MiB")
    return json.loads(path.read_bytes())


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


def from_manifest(manifest: Any, fetch: Fetch, place: Path) -> Image:
    """`manifest` may be an index."""
    for _ in range(_MAX_INDEX_DEPTH):
        if "manifests" in manifest:
            manifest = _load(fetch(choose_manifest(manifest["manifests"])))
    if manifest.get("schemaVersion") == 1:
        raise ImageError("The image has Docker's obsolete schema 1")
    configuration = _load(fetch(manifest["config"]))
    return _flatten(configuration, len(manifest["layers"]), map(fetch, manifest["layers"]), place)


def _flatten(configuration: Any, count: int, layers: Iterator[Path], place: Path) -> Image:
    built_for = (
        f"{configuration.get('os') or 'linux'}/{configuration.get('architecture') or ARCHITECTURE}"
    )
    if built_for != f"linux/{ARCHITECTURE}":
        raise ImageError(f"This host needs linux/{ARCHITECTURE}, and the image is for {built_for}")
    diff_ids = configuration["rootfs"]["diff_ids"] or []
    if not len(diff_ids) == count <= MAX_LAYERS:
        raise ImageError(
            f"The image has {count} layers and {len(diff_ids)} digests; {MAX_LAYERS} at most"
        )

    tree = FileTree()
    for number, (layer, diff_id) in enumerate(zip(layers, diff_ids, strict=True), start=1):
        with reading(f"Layer {number}"):
            plain, sha256 = spill(decompressed(layer), place, f"Unpacking layer {number}/{count}")
            if diff_id != f"sha256:{sha256}":
                check_blob(plain, {"digest": diff_id})
            if plain.stat().st_size:
                add_tar(tree, plain, is_layer=True)
    return store.add(tree, _settings(configuration.get("config") or {}))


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


def from_package(files: FileTree, tag: str, place: Path) -> Image:
    def extract(name: str) -> Path:
        if not (node := files.get(name)) or not node.is_file:
            raise ImageError(f"The image lacks its file {name!r:.100}")
        return spill(node.chunks(), place, "Reading the image")[0]

    def fetch(descriptor: Descriptor) -> Path:
        return check_blob(
            extract("/".join(["blobs", *split_digest(descriptor["digest"])])), descriptor
        )

    if files.get("manifest.json"):
        saved = _load(extract("manifest.json"))
        image = _choose_tag([(each.get("RepoTags") or [""], each) for each in saved], tag)[0]
        layers = image["Layers"]
        return _flatten(_load(extract(image["Config"])), len(layers), map(extract, layers), place)
    index = _load(extract("index.json"))["manifests"]
    tagged = [([(each.get("annotations") or {}).get(_NAME_KEY, "")], each) for each in index]
    return from_manifest({"manifests": _choose_tag(tagged, tag)}, fetch, place)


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
