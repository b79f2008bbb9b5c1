"""The server's folder, which outlasts it.

templates/ID.json   a template with its builds
sandboxes/ID.json   a paused sandbox
snapshots/NAME/     a machine's state, without its image's layers
uploads/HASH        an archive that a build copies from
images.toml         the images that the image cache must keep for all these

A record is written last and removed first, so what a killed server leaves is whole or unused.
"""

import fcntl
import json
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from agentenv._host.storage import write_whole
from agentenv.errors import HostError, ImageError, host_errors
from agentenv.images.cache import catalog, store
from agentenv.images.cache.folders import leasing
from agentenv.images.image import Image
from agentenv.integrations.e2b.hosts import Origin
from agentenv.integrations.e2b.records import Running, SandboxRecord, Saved, Setup, Template
from agentenv.sandbox.snapshot import Snapshot, load_without_layers, save_without_layers

FORMAT = 1

_Record = TypeVar("_Record", Template, SandboxRecord)

_FOLDERS = {Template: "templates", SandboxRecord: "sandboxes"}
_UPLOAD_SECONDS = 24 * 3600


def _setups(record: Template | SandboxRecord) -> list[Setup]:
    if isinstance(record, SandboxRecord):
        return [record.setup]
    return [build.setup for build in record.builds.values() if build.setup]


def stored_image(setup: Setup) -> Image:
    if not (image := catalog.own().image(setup.image)):
        raise ImageError("The template's image was removed from the cache: build it again")
    return image


class Store:
    """One server's at a time. Its calls block, and any thread may make them."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, threading.Lock()
        self._setups: dict[Path, list[Setup]] = {}  # by the file of their record
        self._kept: set[str] | None = None
        with host_errors(f"open the server's folder {root}"):
            for name in (*_FOLDERS.values(), "snapshots", "uploads"):
                (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)
            self._claim = (root / "lock").open("a")
            try:
                self._open()
            except BaseException:
                self.close()
                raise

    def _open(self) -> None:
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostError(f"Another server uses {self._root}: pass another --state") from None
        self.templates = list(self._read(Template))
        self.sandboxes = list(self._read(SandboxRecord))
        self._remove_unused({path.name for path in (self._root / "snapshots").iterdir()})
        self._keep_images()
        catalog.keep_tags(self._root / "images.toml")
        self.remove_old_uploads()

    def _read(self, kind: type[_Record]) -> Iterator[_Record]:
        for path in sorted((self._root / _FOLDERS[kind]).glob("*.json")):
            try:
                stored = json.loads(path.read_bytes())
                if stored["format"] != FORMAT:
                    raise ValueError(f"it has format {stored['format']}, and not {FORMAT}")
                record = kind.model_validate(stored["record"])
            except (ValueError, LookupError, TypeError) as error:
                raise HostError(f"This release cannot read {path}: {error}") from None
            self._setups[path] = _setups(record)
            yield record

    def _path(self, record: Template | SandboxRecord) -> Path:
        return self._root / _FOLDERS[type(record)] / f"{record.id}.json"

    def put(self, record: Template | SandboxRecord) -> None:
        """Snapshots that only its last version used are removed."""
        path = self._path(record)
        with self._lock, host_errors(f"write {path}"):
            before, self._setups[path] = self._setups.get(path, []), _setups(record)
            self._keep_images()
            stored = {"format": FORMAT, "record": record.model_dump(mode="json")}
            write_whole(path, json.dumps(stored), is_durable=True)
            self._remove_unused({setup.saved.folder for setup in before if setup.saved})

    def remove(self, record: Template | SandboxRecord) -> None:
        with self._lock, host_errors(f"remove {(path := self._path(record))}"):
            path.unlink(missing_ok=True)
            before = self._setups.pop(path, [])
            self._keep_images()
            self._remove_unused({setup.saved.folder for setup in before if setup.saved})

    def _all_setups(self) -> list[Setup]:
        return [setup for setups in self._setups.values() for setup in setups]

    def _keep_images(self) -> None:
        setups = self._all_setups()
        ids = {each.image for each in setups} | {each.saved.image for each in setups if each.saved}
        if ids != self._kept:
            lines = (f'"{image_id}" = "{image_id}"\n' for image_id in sorted(ids))
            write_whole(self._root / "images.toml", "".join(lines), is_durable=True)
            self._kept = ids

    def _remove_unused(self, folders: set[str]) -> None:
        for name in folders - {each.saved.folder for each in self._all_setups() if each.saved}:
            shutil.rmtree(self._root / "snapshots" / name, ignore_errors=True)

    def save(self, snapshot: Snapshot, running: Running) -> Saved:
        """It lasts once a record that names it has been put."""
        image = save_without_layers(snapshot, self._root / "snapshots" / (name := uuid.uuid4().hex))
        with host_errors("save the snapshot"), leasing():
            store.remember(("e2b", image.id), image)
        return Saved(folder=name, image=image.id, running=running)

    def load(self, saved: Saved) -> Snapshot:
        return load_without_layers(self._root / "snapshots" / saved.folder)

    def origin_of(self, setup: Setup) -> Origin:
        """For one that a record has."""
        return self.load(setup.saved) if setup.saved else stored_image(setup)

    def upload_path(self, digest: str) -> Path:
        return self._root / "uploads" / digest

    def remove_old_uploads(self) -> None:
        for entry in os.scandir(self._root / "uploads"):
            if entry.stat().st_mtime < time.time() - _UPLOAD_SECONDS:
                Path(entry).unlink(missing_ok=True)

    def close(self) -> None:
        self._claim.close()
