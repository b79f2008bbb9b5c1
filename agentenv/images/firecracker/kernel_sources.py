"""Where a guest kernel comes from: apt, the user's files, or the host itself."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from agentenv._host.storage import OwnedDirectory
from agentenv.errors import HostError, ImageError
from agentenv.images.firecracker.kernel import (
    FEATURES_FILE,
    features_of,
    missing_modules,
    modules_for,
    read_modules,
    read_vmlinux,
)
from agentenv.images.formats.archives import plain_tar, read_tar, reading
from agentenv.images.recipe import read_recipe

_KERNEL_PACKAGE = re.compile(r"^ *Depends: (linux-(?:image|modules|binary)-\d\S+)$", re.MULTILINE)
_KERNEL_FILE = re.compile(r"vmlinu[xz](-.*)?|bzImage")
_MODULE_FILE = re.compile(r".*\.ko(\.\w+)?|modules\.builtin")
_DEB, _RPM = b"!<arch>\n", b"\xed\xab\xee\xdb"
_AR_HEADER_BYTES = 60

_WAYS_OUT = (
    "Bring a kernel's package, such as Debian's linux-image-*-cloud-amd64, and run "
    "`agentenv setup --kernel FILE`."
)


def default_sources(work: Path) -> list[Path]:
    """The packages of apt's stock kernel, downloaded to `work`. With no apt, the host's own."""
    if shutil.which("apt-get"):
        return _download_packages(work)
    return [host_kernel(Path("/"), platform.release())]


def host_kernel(root: Path, release: str) -> Path:
    """Fedora and Arch keep a copy beside the modules, which anyone may read."""
    candidates = [root / "lib/modules" / release / "vmlinuz", root / "boot" / f"vmlinuz-{release}"]
    if found := next((path for path in candidates if os.access(path, os.R_OK)), None):
        return found
    raise HostError(
        f"This host has no apt, and its own kernel cannot be read at {candidates[0]} or "
        f"{candidates[1]}. {_WAYS_OUT}"
    )


def convert(sources: Sequence[Path], target: Path, work: Path) -> None:
    """Make a folder with `vmlinux` and `modules` from packages, folders or a kernel's file."""
    kernels, folders = [], []
    for number, source in enumerate(tqdm(sources, desc="Guest kernel", disable=None)):
        if _KERNEL_FILE.fullmatch(source.name) and source.is_file():
            kernels.append(source)
            folders.append(modules_for(source))
            continue
        folder = source if source.is_dir() else _unpack(source, work / f"package-{number}")
        files = (path for path in folder.rglob("*") if _KERNEL_FILE.fullmatch(path.name))
        kernels += [path for path in files if path.is_file() and not path.is_symlink()]
        folders.append(folder)
    if len(kernels) != 1:
        names = ", ".join(source.name for source in sources)
        raise HostError(f"There must be one vmlinuz or vmlinux in {names}, not {len(kernels)}")

    (target / "modules").mkdir(parents=True)
    (target / "vmlinux").write_bytes(read_vmlinux(kernels[0]))
    modules = read_modules(*folders)
    if missing := missing_modules(modules, folders):
        raise HostError(
            f"The kernel {kernels[0].name} lacks {', '.join(missing)}. If its modules come in "
            f"another package, give --kernel that too. Or: {_WAYS_OUT}"
        )
    for name, module in modules.items():
        (target / "modules" / f"{name}.ko").write_bytes(module)
    (target / FEATURES_FILE).write_text(" ".join(sorted(features_of(target / "vmlinux"))))


def _unpack(package: Path, folder: Path) -> Path:
    """A package's kernel and modules, side by side. A .deb holds a tar, and Arch's is one."""
    folder.mkdir()
    with package.open("rb") as file:
        magic = file.read(len(_DEB))
    if magic.startswith(_RPM):
        raise HostError(
            f"Unpack {package} with `rpm2cpio FILE | cpio -id`, and give --kernel that folder"
        )
    try:
        with reading(package), OwnedDirectory(folder.parent) as spool:
            archive = _data_of_deb(package, spool.path / "data") if magic == _DEB else package
            for path, node in read_tar(plain_tar(archive, spool.path)).root.walk():
                name = os.path.basename(path)
                if node.is_file and (_KERNEL_FILE.fullmatch(name) or _MODULE_FILE.fullmatch(name)):
                    (folder / name).write_bytes(node.read())
    except ImageError as error:
        raise HostError(str(error)) from error
    return folder


def _data_of_deb(package: Path, target: Path) -> Path:
    with package.open("rb") as file:
        file.seek(len(_DEB))
        while (header := file.read(_AR_HEADER_BYTES))[48:58].strip().isdigit():
            size = int(header[48:58])
            if header.startswith(b"data.tar"):
                target.write_bytes(file.read(size))
                return target
            file.seek(size + size % 2, os.SEEK_CUR)
    raise HostError(f"The package {package} is damaged: it holds no data.tar")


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
