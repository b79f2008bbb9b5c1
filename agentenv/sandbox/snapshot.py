"""Snapshots, and their form on disk."""

import dataclasses
import hashlib
import json
import os
import platform
import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO, Self

from agentenv._host.config import StrPath, VmConfig, as_location
from agentenv._host.object_store import ObjectStore, open_store
from agentenv._host.storage import (
    OwnedDirectory,
    cache_directory,
    copy_sparse,
    path_of,
    publish,
    sha256_of,
    sync_to_disk,
)
from agentenv.errors import SnapshotError, host_errors
from agentenv.images.cache import store
from agentenv.images.cache.folders import Lease, layer_folder
from agentenv.images.cache.layer import whole_file
from agentenv.images.formats.archives import file_chunks
from agentenv.images.formats.erofs import DIGEST_LENGTH
from agentenv.images.image import Image, Settings
from agentenv.machines.base import IMAGE_FILE, Machine, MachineSpec, State
from agentenv.machines.capabilities import CAPABILITIES
from agentenv.sandbox.saving.items import Outgoing, describe_machine, read_machine
from agentenv.sandbox.saving.store import MANIFEST, NoSaveError, Save

# In 1, the image is always one file: a tar archive, or Firecracker's disk. 2 has only one image.
FORMAT = 3

_MANIFEST = "snapshot.json"
_KIND, _KEY = "a snapshot", "snapshot"  # At a URL it is a save, since no folder is renamed there.
_MAX_MANIFEST_BYTES = 1 << 20
_SETTINGS = ("backend", "vcpus", "mem_size_mib", "disk_mib", "max_processes", "frame_shape")
_OPTIONAL = re.compile(r"scratch|sidecar-\d+")
_LAYER = re.compile(f"layer-([0-9a-f]{{{DIGEST_LENGTH}}})")


class Snapshot:
    """A machine at one moment. It never changes, and outlives the machine that it came from.

    Get one from `Sandbox.snapshot` or `Snapshot.load`, and start from it with
    `Sandbox(snapshot=...)`.
    """

    def __init__(self, spec: MachineSpec, state: State) -> None:
        if disk := state.files.get(IMAGE_FILE):
            image = Image(spec.image.digest, (), spec.image.settings, path_of(disk))
            spec = dataclasses.replace(spec, image=image)
        self._spec, self._state = spec, state
        self._lease = Lease()
        for digest in spec.layers:
            self._lease.hold(layer_folder(digest))

    @property
    def backend(self) -> str:
        return self._spec.backend

    def save(self, path: StrPath) -> None:
        """Write a folder that holds everything, the image too. It appears whole or not at all.

        An earlier snapshot at `path` is replaced. Anything else there is left alone, and raises.
        `path` may be an fsspec URL, to which only what it lacks is sent.
        """
        if isinstance(location := as_location("path", path), Path):
            self._save(location.resolve(), with_layers=True)
            return
        target = Save(_KIND, location)
        with target.updating(needs_earlier=False), closing(Outgoing()) as outgoing:
            held = self._held()
            facts = {"machine": describe_machine(held), "guest": self._state.facts}
            item = outgoing.item(facts, self._state.parts(), held.layers, self)
            target.write({_KEY: item}, outgoing.read, lambda _: None)

    def _held(self) -> MachineSpec:
        return self._spec.with_images([store.hold(each, self._lease) for each in self._spec.images])

    def _save(self, target: Path, *, with_layers: bool) -> Image:
        with host_errors(f"save the snapshot to {target}"):
            if target.exists() and not _is_replaceable(target):
                raise SnapshotError(f"{target} holds something other than a snapshot")
            target.parent.mkdir(parents=True, exist_ok=True)
            with OwnedDirectory(target.parent) as staging:
                draft = staging.path / "draft"
                image = self._write(draft, with_layers)
                publish(draft, target)
        return image

    def _write(self, folder: Path, with_layers: bool) -> Image:
        folder.mkdir()
        for name, file in self._state.files.items():
            with (folder / name).open("wb", buffering=0) as copy:
                copy_sparse(file, copy)
        image = (held := self._held()).image
        for digest in set(held.layers if with_layers else ()):
            with (folder / f"layer-{digest}").open("wb") as saved:
                saved.writelines(whole_file(layer_folder(digest)))
        content = {
            **{name: getattr(self._spec, name) for name in _SETTINGS},
            "image": dataclasses.asdict(self._spec.image.settings),
            "layers": image.layers,
            "other_images": [(i.layers, dataclasses.asdict(i.settings)) for i in held.other_images],
            "mounts": held.mounts,
            "sidecars": held.sidecars,
            "facts": self._state.facts,
            "files": {path.name: sha256_of(path) for path in sorted(folder.iterdir())},
        }
        manifest = {"format": FORMAT, "sha256": _digest(content), "content": content}
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        sync_to_disk(folder)
        return image

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Open a saved snapshot, after checking every file against its recorded hash."""
        location = as_location("path", path)
        if isinstance(location, Path) and not (location / MANIFEST).exists():
            return cls._load(location, with_layers=True)
        try:
            (source := Save(_KIND, location)).open()
        except NoSaveError:
            if not (snapshot := cls._load_copy_of_folder(open_store("path", location))):
                raise
            return snapshot
        with host_errors(f"load the snapshot at {source.url}"), closing(Lease()) as lease:
            items, incoming = source.fetch(source.facts([_KEY]), lease)
            facts, files, _ = items[_KEY]
            _warn_of_kernel(source.url, facts["guest"])
            return cls(read_machine(facts["machine"]), incoming.state(files, facts["guest"]))

    @classmethod
    def _load_copy_of_folder(cls, objects: ObjectStore) -> Self | None:
        with host_errors(f"load the snapshot at {objects.url}"):
            if _MANIFEST not in (names := objects.sizes("")):
                return None
            with OwnedDirectory(cache_directory()) as copy:
                for name in filter(_is_ours, names):
                    with (copy.path / name).open("wb") as file:
                        file.writelines(objects.chunks(name))
                return cls._load(copy.path, with_layers=True)

    @classmethod
    def _load(cls, folder: Path, *, with_layers: bool) -> Self:
        try:
            with ExitStack() as undo:
                content = _read_manifest(folder / _MANIFEST)
                others = [
                    Image.of(digests, Settings.from_json(settings))
                    for digests, settings in content.get("other_images", ())
                ]
                digests = [*content.get("layers", ()), *(d for i in others for d in i.layers)]
                layers = [f"layer-{digest}" for digest in digests]
                uses: Any = {
                    key: tuple((str(name), int(number)) for name, number in content.get(key, ()))
                    for key in ("mounts", "sidecars")
                }
                if not all(map(_LAYER.fullmatch, layers)):
                    raise ValueError("it names a layer by no digest")
                backend = CAPABILITIES[content["backend"]]
                names = backend.snapshot_files | {*filter(_OPTIONAL.fullmatch, content["files"])}
                names |= set(layers or [IMAGE_FILE]) if with_layers else set()
                files: dict[str, BinaryIO] = {
                    name: undo.enter_context((folder / name).open("rb")) for name in names
                }
                for name, file in files.items():
                    if sha256_of(path_of(file)) != content["files"][name]:
                        raise ValueError(f"its file {name!r} was cut short or altered")
                config = VmConfig.take_from({name: content[name] for name in _SETTINGS})
                image_settings = Settings.from_json(content["image"])
                undo.pop_all()
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            raise SnapshotError(f"{folder} is no usable snapshot: {error}") from error

        _warn_of_kernel(folder, content["facts"])
        saved = State({n: files.pop(n) for n in set(layers) if with_layers}, {})
        if with_layers and not layers:
            images = [_one_file_image(files, content, image_settings)]
        else:
            images = [Image.of(content["layers"], image_settings), *others]
            images = [_with_layers_in(saved, each) for each in images] if with_layers else images
        settings = {name: getattr(config, name) for name in _SETTINGS}
        spec = MachineSpec(image=images[0], **settings, **uses).with_images(images)
        return cls(spec, State(files, content["facts"]))


def _warn_of_kernel(location: object, facts: Mapping[str, Any]) -> None:
    if (theirs := facts.get("host_kernel")) not in (None, platform.release()):
        warnings.warn(
            f"{location} was saved under the host kernel {theirs}, and this is "
            f"{platform.release()}. Firecracker does not promise that it runs here.",
            RuntimeWarning,
            stacklevel=3,
        )


def _with_layers_in(saved: State, image: Image) -> Image:
    """It enters the cache when a machine first needs it."""

    def import_layers() -> Image:
        for digest in set(image.layers):
            store.receive_layer(digest, file_chunks(path_of(saved.files[f"layer-{digest}"])))
        return image

    return dataclasses.replace(image, make_again=import_layers)


def _one_file_image(files: dict[str, BinaryIO], content: Any, settings: Settings) -> Image:
    """It takes an archive out of `files`."""
    digest = content["files"][IMAGE_FILE]
    if CAPABILITIES[content["backend"]].boots_disks:
        return Image(digest, (), settings)
    saved = State({IMAGE_FILE: files.pop(IMAGE_FILE)}, {})
    return Image(
        digest,
        settings=settings,
        make_again=lambda: store.import_archive(path_of(saved.files[IMAGE_FILE]), digest),
    )


def snapshot_of(machine: Machine, state: State) -> Snapshot:
    return Snapshot(machine.held, state)


def contents_of(snapshot: Snapshot) -> tuple[MachineSpec, State]:
    return snapshot._spec, snapshot._state  # noqa: SLF001 (kept off the public class)


def save_without_layers(snapshot: Snapshot, folder: Path) -> Image:
    """Returns its image, which the caller must keep in the cache."""
    return snapshot._save(folder, with_layers=False)  # noqa: SLF001 (kept off the public class)


def load_without_layers(folder: Path) -> Snapshot:
    return Snapshot._load(folder, with_layers=False)  # noqa: SLF001 (kept off the public class)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read_manifest(path: Path) -> Any:
    with path.open("rb") as file:
        manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
    if manifest["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"it has format {manifest['format']}, and this release reads 1 to {FORMAT}"
        )
    if manifest["sha256"] != _digest(manifest["content"]):
        raise ValueError(f"its {_MANIFEST} was altered")
    return manifest["content"]


def _is_ours(name: str) -> bool:
    known = {_MANIFEST, IMAGE_FILE}.union(*(each.snapshot_files for each in CAPABILITIES.values()))
    return name in known or bool(_LAYER.fullmatch(name) or _OPTIONAL.fullmatch(name))


def _is_replaceable(path: Path) -> bool:
    if not path.is_dir():
        return False
    names = os.listdir(path)
    return not names or (_MANIFEST in names and all(map(_is_ours, names)))
