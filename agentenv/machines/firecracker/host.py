"""What Firecracker needs of this host, and what its snapshots depend on."""

import dataclasses
import functools
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from agentenv._host.kernel import linux_version
from agentenv._host.mounts import Mount
from agentenv._host.storage import file_stamp, fingerprint, sha256_of
from agentenv.errors import HostError
from agentenv.images.firecracker.downloads import installed_firecracker, installed_kernel

_OLDEST = (1, 12, 0)
_BROKEN = (1, 16, 0)
_FIRST_WITH_TRACK_DIRTY_PAGES = (1, 13, 0)
_FIRST_WITH_PMEM = _FIRST_WITH_FREE_PAGE_REPORTING = (1, 14, 0)
_FIRST_WITH_LARGE_DIFFS = (1, 14, 2)


@dataclasses.dataclass(frozen=True)
class Firecracker:
    """A Firecracker binary, and what its version can do."""

    path: Path
    version: tuple[int, ...]
    sha256: str

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def jailer(self) -> Path:
        """It must be of the same release, so it is looked for beside this."""
        path = self.path.with_name(self.path.name.replace("firecracker", "jailer"))
        if path == self.path or not os.access(path, os.X_OK):
            raise HostError(
                f"No jailer lies beside {self.path}, with `jailer` for `firecracker` in its name."
            )
        return path

    @property
    def dirty_tracking_field(self) -> str:
        """Its name in a load request, which refuses fields that it does not know."""
        is_recent = self.version >= _FIRST_WITH_TRACK_DIRTY_PAGES
        return "track_dirty_pages" if is_recent else "enable_diff_snapshots"

    def takes_diffs_of(self, mem_size_mib: int) -> bool:
        """Older releases corrupt a diff of memory above 3 GiB."""
        return mem_size_mib <= 3072 or self.version >= _FIRST_WITH_LARGE_DIFFS

    @property
    def reports_free_pages(self) -> bool:
        return self.version >= _FIRST_WITH_FREE_PAGE_REPORTING

    @property
    def shares_memory(self) -> bool:
        """Whether a guest can map a host file. The device sits at 512 GiB, which takes 40 bits."""
        bits = int(_cpu_facts().get("address sizes", "0").split()[0])
        return self.version >= _FIRST_WITH_PMEM and bits >= 40


def require_kvm() -> None:
    if platform.machine() != "x86_64":
        raise HostError(f"The firecracker backend needs x86-64, and this is {platform.machine()}.")
    if not os.path.exists("/dev/kvm"):
        raise HostError("This host has no /dev/kvm.")
    if os.path.exists("/sys/module/kvm_pvm"):
        raise HostError("This host's KVM is kvm_pvm, which cannot run stock guest kernels.")
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise HostError("This user may not open /dev/kvm.")


def find_firecracker() -> Firecracker:
    if chosen := os.environ.get("AGENTENV_FIRECRACKER"):
        if not (found := shutil.which(chosen)):
            raise HostError(f"AGENTENV_FIRECRACKER is {chosen}, which is no program.")
    elif not (found := shutil.which(installed_firecracker()) or shutil.which("firecracker")):
        raise HostError("Firecracker is not installed: run `agentenv setup`.")
    return inspect_firecracker(Path(found))


def inspect_firecracker(program: Path) -> Firecracker:
    """Raises `HostError` unless it is a release that we can use. No release is too new."""
    return _inspect(file_stamp(program.resolve()))


@functools.cache
def _inspect(stamp: tuple[str, int, int]) -> Firecracker:
    path = Path(stamp[0])
    try:
        said = subprocess.run([path, "--version"], capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"Could not run {path}: {error}") from error
    return Firecracker(path, check_version(said.stdout.decode(errors="replace")), sha256_of(path))


def check_version(said: str) -> tuple[int, ...]:
    if not (match := re.search(r"Firecracker v(\d+)\.(\d+)\.(\d+)", said)):
        raise HostError(f"That program is not Firecracker: its --version says {said[:80]!r}.")
    version = tuple(map(int, match.groups()))
    if version == _BROKEN:
        raise HostError("Firecracker 1.16.0 can lose vsock for good in a snapshot: use 1.16.1.")
    if version < _OLDEST:
        raise HostError(f"{match[0]} is too old: use 1.12 or later, or run `agentenv setup`.")
    return version


def creates_vms_slowly(release: str, mounts: Sequence[Mount], nx_huge_pages: str) -> bool:
    """On Linux 6.1, each new VM waits for a global cgroup lock, unless a setting says otherwise."""
    is_mended = nx_huge_pages == "never" or any("favordynmods" in m.options for m in mounts)
    return linux_version(release) == (6, 1) and not is_mended


def find_kernel(chosen: Path | None) -> Path:
    if not chosen and not installed_kernel().exists():
        raise HostError("No guest kernel is installed: run `agentenv setup`.")
    return chosen or installed_kernel()


@functools.cache
def _cpu_facts() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return dict(re.findall(r"^(.*?)\s*: (.*)$", first, re.MULTILINE))


def snapshot_requirements(firecracker: Firecracker) -> dict[str, str]:
    """What must be the same where a snapshot is restored. Firecracker itself would only warn."""
    cpu = _cpu_facts()
    features = fingerprint(sorted(cpu.get("flags", "").split()))[:8]
    return {
        "Firecracker": f"{firecracker.release} (sha256 {firecracker.sha256[:16]})",
        "CPU": f"{cpu.get('model name')} (features {features})",
    }
