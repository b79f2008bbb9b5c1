"""The records that say which images a cache has, what they are called, and which must stay."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from agentenv._host.storage import cache_directory, fingerprint, write_whole
from agentenv._host.text_files import read_table
from agentenv.errors import ArgumentError
from agentenv.images.cache.folders import CACHE, folder
from agentenv.images.image import Image, Settings

FIRST_CACHE = "images-1"


class Source(NamedTuple):
    """What a key last gave. With no label, the image is only a step on the way to another."""

    id: str
    stamp: str
    label: str
    origin: tuple[str, int] | None = None  # a path of the host that it was made from, and its time

    @property
    def can_be_made_again(self) -> bool:
        with suppress(OSError):
            return not self.origin or os.stat(self.origin[0]).st_mtime_ns == self.origin[1]
        return False


def _read(path: Path) -> Any:
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())


@dataclasses.dataclass(frozen=True)
class Catalog:
    """Version 1 has the same records, but its images are whole archives and list no layers."""

    root: Path

    def image_file(self, image_id: str) -> Path:
        return self.root / "images" / f"{image_id.removeprefix('sha256:')}.json"

    def source_file(self, key: object) -> Path:
        return self.root / "sources" / f"{fingerprint(key)}.json"

    def archive_of(self, image: Image) -> Path:
        return self.root / "files" / image.digest / "image.tar"

    def image(self, image_id: str) -> Image | None:
        """The one whose id starts like this, if there is just one and its files are there."""
        path = self.image_file(image_id)
        found = [path] if len(path.stem) == 64 else list(path.parent.glob(f"{path.stem}*.json"))
        if len(found) != 1 or not (record := _read(found[0])):
            return None
        layers, settings = tuple(record.get("layers", ())), Settings.from_json(record["settings"])
        image = Image(record["files"], layers, settings)
        files = [f"{self.root}/layers/{digest}" for digest in layers]
        return image if all(map(os.path.exists, files or [str(self.archive_of(image))])) else None

    def source(self, key: object) -> Source | None:
        return _source_in(self.source_file(key))

    def sources(self) -> Iterator[tuple[Path, Source]]:
        for path in (self.root / "sources").glob("*.json"):
            if source := _source_in(path):
                yield path, source

    def forget_missing(self) -> None:
        """Delete the records of images whose files have gone."""
        for path in (self.root / "images").glob("*.json"):
            if not self.image(path.stem):
                path.unlink(missing_ok=True)
        for path, source in self.sources():
            if not self.image_file(source.id).exists():
                path.unlink(missing_ok=True)


def _source_in(path: Path) -> Source | None:
    if not (fields := _read(path)):
        return None
    origin = fields.get("origin")
    return Source(fields["id"], fields["stamp"], fields["label"], origin and tuple(origin))


def own() -> Catalog:
    return Catalog(cache_directory(CACHE))


def first_releases() -> Catalog:
    return Catalog(cache_directory() / FIRST_CACHE)


def shared() -> list[Catalog]:
    """Those of another cache, which is only read."""
    if not (home := os.environ.get("AGENTENV_SHARED_CACHE")):
        return []
    names = os.listdir(home := os.path.expanduser(home))  # which says so if it is not there
    return [Catalog(Path(home, name).absolute()) for name in (CACHE, FIRST_CACHE) if name in names]


def write_image(image: Image) -> None:
    record = {"files": image.digest, "settings": dataclasses.asdict(image.settings)}
    path = folder("images") / own().image_file(image.id).name
    write_whole(path, json.dumps({**record, "layers": image.layers}))


def write_source(key: object, source: Source) -> None:
    write_whole(folder("sources") / own().source_file(key).name, json.dumps(source._asdict()))


def aliases_file() -> Path:
    return Path(os.environ.get("AGENTENV_ALIASES") or cache_directory() / "aliases.toml").absolute()


def keep(image: Image) -> None:
    """From eviction, for as long as its record lasts."""
    (folder("kept") / image.id.removeprefix("sha256:")).touch()


def keep_tags(file: Path | None = None) -> None:
    """From eviction by processes that use another file of aliases than this, or than ours."""
    file = file or aliases_file()
    with suppress(FileExistsError):
        (folder("kept") / fingerprint(file)).symlink_to(file)


def tagged_ids() -> set[str]:
    links = [path.readlink() for path in folder("kept").iterdir() if path.is_symlink()]
    targets = set[str]()
    for file in {aliases_file(), cache_directory() / "aliases.toml", *links}:
        try:
            targets.update(map(str, read_table(file).values()))
        except ArgumentError as error:  # Its owner may remove it at any moment.
            if os.path.exists(file) and not isinstance(error.__cause__, FileNotFoundError):
                raise
    return {target for target in targets if target.startswith("sha256:")}


def irreplaceable_ids() -> set[str]:
    """Those that are used by their id, or whose source has gone or changed."""
    marked = {f"sha256:{path.name}" for path in folder("kept").iterdir() if not path.is_symlink()}
    return marked | {source.id for _, source in own().sources() if not source.can_be_made_again}


def layers_of(image_ids: set[str]) -> set[str]:
    return {digest for image in map(own().image, image_ids) if image for digest in image.layers}
