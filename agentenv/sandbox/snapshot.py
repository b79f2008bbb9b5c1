"""Snapshots, and their form on disk."""

import dataclasses
import hashlib
import json
import os
import platform
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from agentenv._storage import OwnedDirectory, copy_sparse, path_of, publish, sha256_of, sync_to_disk
from agentenv.backends.base import MachineSpec, State
from agentenv.config import StrPath, VmConfig, as_path
from agentenv.errors import SnapshotError, host_errors
from agentenv.images.image import Image, Settings

FORMAT = 1

_MANIFEST = "snapshot.json"
_MAX_MANIFEST_BYTES = 1 << 20
_SETTINGS = ("backend", "vcpus", "mem_size_mib", "disk_mib", "max_processes", "frame_shape")
_DISK = "scratch"
_FILES = {"firecracker": {"image", "memory", "vmstate"}, "namespace": {"image", "changes", "shell"}}


class Snapshot:
    """A machine at one moment. It never changes, and outlives the machine that it came from.

    Get one from `Sandbox.snapshot` or `Snapshot.load`, and start from it with
    `Sandbox(snapshot=...)`.
    """

    def __init__(self, spec: MachineSpec, state: State) -> None:
        image = dataclasses.replace(spec.image, source=path_of(state.files["image"]))
        self._spec = dataclasses.replace(spec, image=image)
        self._state = state

    @property
    def backend(self) -> str:
        return self._spec.backend

    def save(self, path: StrPath) -> None:
        """Write a folder that holds everything, the image too. It appears whole or not at all.

        An earlier snapshot at `path` is replaced. Anything else there is left alone, and raises.
        """
        target = as_path("path", path).resolve()
        with host_errors(f"save the snapshot to {target}"):
            if target.exists() and not _is_replaceable(target):
                raise SnapshotError(f"{target} holds something other than a snapshot")
            target.parent.mkdir(parents=True, exist_ok=True)
            with OwnedDirectory(target.parent) as staging:
                draft = staging.path / "draft"
                self._write(draft)
                publish(draft, target)

    def _write(self, folder: Path) -> None:
        folder.mkdir()
        for name, file in self._state.files.items():
            with (folder / name).open("wb", buffering=0) as copy:
                copy_sparse(file, copy)
        content = {
            **{name: getattr(self._spec, name) for name in _SETTINGS},
            "image": dataclasses.asdict(self._spec.image.settings),
            "facts": self._state.facts,
            "files": {name: sha256_of(folder / name) for name in self._state.files},
        }
        manifest = {"format": FORMAT, "sha256": _digest(content), "content": content}
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        sync_to_disk(folder)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Open a saved snapshot, after checking every file against its recorded hash."""
        folder = as_path("path", path)
        try:
            with ExitStack() as undo:
                content = _read_manifest(folder / _MANIFEST)
                names = _FILES[content["backend"]] | (content["files"].keys() & {_DISK})
                files = {name: undo.enter_context((folder / name).open("rb")) for name in names}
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

        if (theirs := content["facts"].get("host_kernel")) not in (None, platform.release()):
            warnings.warn(
                f"{folder} was saved under the host kernel {theirs}, and this is "
                f"{platform.release()}. Firecracker does not promise that it runs here.",
                RuntimeWarning,
                stacklevel=2,
            )
        image = Image(
            content["files"]["image"],
            Path(),
            image_settings,
            is_disk=config.backend == "firecracker",
        )
        settings = {name: getattr(config, name) for name in _SETTINGS}
        return cls(MachineSpec(image=image, **settings), State(files, content["facts"]))


def contents_of(snapshot: Snapshot) -> tuple[MachineSpec, State]:
    return snapshot._spec, snapshot._state  # noqa: SLF001 (kept off the public class)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read_manifest(path: Path) -> Any:
    with path.open("rb") as file:
        manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
    if manifest["format"] != FORMAT:
        raise ValueError(f"it has format {manifest['format']}, and this release reads {FORMAT}")
    if manifest["sha256"] != _digest(manifest["content"]):
        raise ValueError(f"its {_MANIFEST} was altered")
    return manifest["content"]


def _is_replaceable(path: Path) -> bool:
    if not path.is_dir():
        return False
    names = set(os.listdir(path))
    return not names or (_MANIFEST in names and names <= {_MANIFEST, _DISK}.union(*_FILES.values()))
