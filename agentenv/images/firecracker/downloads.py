"""Gets Firecracker and a stock guest kernel. Nothing here needs root."""

import hashlib
import re
import tarfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from agentenv._host.storage import (
    OwnedDirectory,
    build_once,
    cache_directory,
    publish,
    sync_to_disk,
)
from agentenv.errors import HostError, host_errors
from agentenv.images.firecracker.kernel import features_of, release_of
from agentenv.images.firecracker.kernel_sources import convert, default_sources
from agentenv.images.formats.archives import file_chunks
from agentenv.images.progress import byte_bar
from agentenv.images.recipe import read_recipe

_MAX_ARCHIVE_BYTES = 256 << 20
_ANY_RELEASE = ["firecracker-v*-x86_64", "jailer-v*-x86_64"]


def _pinned_firecracker() -> Path:
    name = str(read_recipe("firecracker")["members"][0])
    return cache_directory("bin") / name / name


def _release_of(program: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", program.name)[:3]]


def installed_firecracker() -> Path:
    """The newest that `setup` has installed, or else where it would put the pinned release."""
    found = cache_directory("bin").glob(f"{_ANY_RELEASE[0]}/{_ANY_RELEASE[0]}")
    return max(found, key=_release_of, default=_pinned_firecracker())


def installed_kernel() -> Path:
    return cache_directory() / "kernel" / "vmlinux"


def install_firecracker(archive: Path | None = None) -> Path:
    """Install the pinned release, from `archive` if it was downloaded elsewhere."""
    release, pinned = read_recipe("firecracker"), _pinned_firecracker()
    source = archive or release["url"]
    if archive or _release_of(installed_firecracker()) <= _release_of(pinned):
        build_once(
            pinned.parent,
            lambda to: fetch_members(source, release["sha256"], release["members"], to),
        )
    return installed_firecracker()


def install_other_firecracker(archive: Path, sha256: str, check: Callable[[Path], object]) -> Path:
    """Install any release beside the others, unless `check` raises for its program."""
    with host_errors("install Firecracker"), OwnedDirectory(cache_directory("bin")) as work:
        draft = work.path / "release"
        fetch_members(archive, sha256.lower(), _ANY_RELEASE, draft)
        check(program := next(draft.glob(_ANY_RELEASE[0])))
        sync_to_disk(draft)
        publish(draft, cache_directory("bin") / program.name)
    return installed_firecracker()


def fetch_members(source: str | Path, sha256: str, members: list[str], target: Path) -> None:
    """Download a tar archive, check it, and keep the programs that match `members` in a folder."""
    archive_path = target.with_name("download.tgz")
    if (actual := _download(source, archive_path)) != sha256:
        raise HostError(
            f"{source} has SHA-256 {actual}, not the pinned {sha256}; nothing is installed. For "
            "another release, give its published hash to `agentenv setup --firecracker-sha256`."
        )
    target.mkdir()
    with tarfile.open(archive_path) as archive:
        for entry in archive:
            name = PurePosixPath(entry.name).name
            if any(fnmatch(name, each) for each in members) and (
                file := archive.extractfile(entry)
            ):
                (target / name).write_bytes(file.read())
                (target / name).chmod(0o755)
    if missing := [each for each in members if not any(target.glob(each))]:
        raise HostError(f"{source} holds no {min(missing)}")


def _download(source: str | Path, target: Path) -> str:
    from agentenv.images.http import connections, transfers  # urllib3 is slow to import.

    digest, client = hashlib.sha256(), connections.Client()

    def request(headers: Mapping[str, str]) -> connections.Response:
        response = client.open(str(source), headers)
        if response.status == HTTPStatus.OK:
            bar.total = response.length
        return response

    if isinstance(source, Path):
        chunks = file_chunks(source)
    else:
        chunks = transfers.stream([request], _MAX_ARCHIVE_BYTES)
    try:
        with (
            closing(client),
            closing(chunks),
            target.open("wb") as file,
            byte_bar("Firecracker") as bar,
        ):
            for chunk in chunks:
                digest.update(chunk)
                bar.update(file.write(chunk))
                if file.tell() >= _MAX_ARCHIVE_BYTES:
                    break
    except (OSError, transfers.GaveUpError) as error:
        raise HostError(
            f"Could not download {source}: {error}. Fetch it elsewhere and pass it to `agentenv "
            "setup --firecracker-archive`, or point AGENTENV_FIRECRACKER at a binary."
        ) from error
    return digest.hexdigest()


def install_kernel(sources: Sequence[Path] = ()) -> Path:
    """Install the kernel that `sources` hold, in place of any other. With none, get a stock one."""
    folder = installed_kernel().parent
    with host_errors("install the guest kernel"), OwnedDirectory(folder.parent) as work:
        if sources:
            convert(sources, draft := work.path / "kernel", work.path)
            sync_to_disk(draft)
            publish(draft, folder)
        elif installed_kernel().exists() and "veth" not in features_of(installed_kernel()):
            with suppress(HostError):  # Offline, the old one still serves.
                _renew_stock_kernel(work.path)
        else:
            build_once(folder, lambda to: convert(default_sources(work.path), to, work.path))
    return installed_kernel()


def _renew_stock_kernel(work: Path) -> None:
    """Earlier releases installed fewer modules. A kernel of another flavour is the user's own."""

    def flavour(kernel: Path) -> str:
        return re.sub(r".*\d-", "", release_of(kernel))

    convert(default_sources(work), draft := work / "kernel", work)
    if flavour(draft / "vmlinux") == flavour(installed_kernel()):
        sync_to_disk(draft)
        publish(draft, installed_kernel().parent)
