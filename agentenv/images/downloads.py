"""Gets Firecracker and a stock guest kernel. Nothing here needs root."""

import hashlib
import http.client
import os
import re
import shutil
import subprocess
import tarfile
import urllib.request
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from agentenv._storage import OwnedDirectory, build_once, cache_directory
from agentenv.errors import HostError, host_errors
from agentenv.images.kernel import read_modules, read_vmlinux
from agentenv.images.recipe import read_recipe

_MAX_ARCHIVE_BYTES = 256 << 20
_KERNEL_PACKAGE = re.compile(r"^ *Depends: (linux-(?:image|modules|binary)-\d\S+)$", re.MULTILINE)


def installed_firecracker() -> Path:
    name = str(read_recipe("firecracker")["members"][0])
    return cache_directory("bin") / name / name


def installed_kernel() -> Path:
    return cache_directory() / "kernel" / "vmlinux"


def install_firecracker(archive: Path | None = None) -> Path:
    """Install the pinned release, from `archive` if it was downloaded elsewhere."""
    release = read_recipe("firecracker")
    url = archive.absolute().as_uri() if archive else release["url"]
    build_once(
        installed_firecracker().parent,
        lambda target: fetch_members(url, release["sha256"], release["members"], target),
    )
    return installed_firecracker()


def fetch_members(url: str, sha256: str, members: list[str], target: Path) -> None:
    """Download a tar archive, check it, and keep some programs from it in a new folder."""
    archive_path = target.with_name("download.tgz")
    if (actual := _download(url, archive_path)) != sha256:
        raise HostError(
            f"{url} has SHA-256 {actual}, not the pinned {sha256}; nothing is installed"
        )
    target.mkdir()
    with tarfile.open(archive_path) as archive:
        for entry in archive:
            name = PurePosixPath(entry.name).name
            if name in members and (file := archive.extractfile(entry)):
                (target / name).write_bytes(file.read())
                (target / name).chmod(0o755)
    if missing := set(members) - set(os.listdir(target)):
        raise HostError(f"{url} holds no {min(missing)}")


def _download(url: str, target: Path) -> str:
    digest = hashlib.sha256()
    try:
        with urllib.request.urlopen(url, timeout=30) as response, target.open("wb") as file:
            size = int(response.headers.get("Content-Length", 0)) or None
            with tqdm(
                desc="Firecracker", total=size, unit="B", unit_scale=True, disable=None
            ) as bar:
                while (chunk := response.read(1 << 16)) and file.tell() < _MAX_ARCHIVE_BYTES:
                    digest.update(chunk)
                    bar.update(file.write(chunk))
    except (OSError, http.client.HTTPException) as error:
        raise HostError(
            f"Could not download {url}: {error}. Fetch it elsewhere and pass it to `agentenv setup "
            "--firecracker-archive`, or point AGENTENV_FIRECRACKER at a binary."
        ) from error
    return digest.hexdigest()


def install_kernel() -> Path:
    with host_errors("install the guest kernel"):
        build_once(installed_kernel().parent, _build_kernel)
    return installed_kernel()


def _build_kernel(target: Path) -> None:
    if not shutil.which("apt-get"):
        raise HostError(
            "The guest kernel comes through apt, which this host lacks. Pass a kernel of your own "
            "as kernel_image, or copy the cache's `kernel` folder from a Debian or Ubuntu host."
        )
    with OwnedDirectory(target.parent) as work:
        tree = work.path / "tree"
        for package in tqdm(_download_packages(work.path), desc="Guest kernel", disable=None):
            _run(["dpkg-deb", "--extract", str(package), str(tree)], work.path)
        if not (image := next(tree.rglob("vmlinuz*"), None)):
            raise HostError("The distribution's kernel packages hold no vmlinuz")
        (target / "modules").mkdir(parents=True)
        (target / "vmlinux").write_bytes(read_vmlinux(image))
        for name, module in read_modules(tree).items():
            (target / "modules" / f"{name}.ko").write_bytes(module)


def _download_packages(folder: Path) -> list[Path]:
    # Lists of our own: the system's may be missing or stale, and only root can refresh them.
    (folder / "lists/partial").mkdir(parents=True)
    settings = [f"Dir::State::Lists={folder}/lists", f"Dir::Cache={folder}", "Debug::NoLocking=1"]
    if os.geteuid() == 0:
        settings.append("APT::Sandbox::User=root")
    options = [f"-o{setting}" for setting in settings]
    # One unreachable source fails the update, and need not matter.
    complaints = _run(["apt-get", *options, "-qq", "update"], folder, check=False).stderr

    candidates = read_recipe("kernel")["packages"]
    for candidate in candidates:
        names: set[str] = set()
        unexplored = [candidate]
        while unexplored:  # Ubuntu keeps the modules in a package of their own.
            depends = _run(
                ["apt-cache", *options, "depends", unexplored.pop()], folder, check=False
            )
            found = set(_KERNEL_PACKAGE.findall(depends.stdout)) - names
            names |= found
            unexplored += found
        if names:
            _run(["apt-get", *options, "-qq", "download", *names], folder)
            return list(folder.glob("*.deb"))
    raise HostError(f"apt's sources offer none of {', '.join(candidates)}. {complaints}".strip())


def _run(argv: list[str], folder: Path, *, check: bool = True) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(
        argv, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    if check and done.returncode:
        raise HostError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done
