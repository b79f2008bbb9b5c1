"""Why this host may refuse the namespace backend something, and the exact remedy.

A remedy that the project has not tried for real says so.
"""

import dataclasses
import os
import platform
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from agentenv._core import GUEST_AGENT
from agentenv._core.results import StepFailedError
from agentenv._host.kernel import linux_version, read_setting
from agentenv._host.mounts import Mount, read_mounts
from agentenv.errors import HostError

Place = Literal["host", "docker", "podman", "kubernetes", "slurm"]

OLDEST_LINUX = (5, 11)

_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_SYSCTLS = ("user.max_user_namespaces", "kernel.unprivileged_userns_clone", _APPARMOR)

# The kernel keeps these folders empty, so a mount on one hides nothing.
_MOUNT_POINTS = (Path("/proc/sys/fs/binfmt_misc"), Path("/proc/fs/nfsd"))

_CONTAINER_REMEDIES = {
    "docker": (
        "Start the container with `--security-opt seccomp=unconfined "
        "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`.\n"
        "With NVIDIA's runtime, add `--cap-add SYS_ADMIN` and run as root (not tried on a GPU)."
    ),
    "podman": (
        "Start the container with `--security-opt seccomp=unconfined "
        "--security-opt apparmor=unconfined --security-opt 'unmask=/proc/*'`."
    ),
    "kubernetes": (
        "Give the container this, and run it as root (not tried on a cluster):\n"
        "  securityContext: {capabilities: {add: [SYS_ADMIN]}, seccompProfile: {type: Unconfined}, "
        "appArmorProfile: {type: Unconfined}}"
    ),
}

_CGROUP_REMEDIES = {
    "host": (
        "Run under `systemd-run --user --scope`, with Delegate=cpu memory pids for user@.service "
        "(not tried)."
    ),
    "slurm": (
        "Slurm gives a job no cgroup to divide. Ask for the machines' total with `--mem` and "
        "`--cpus-per-task`."
    ),
}

# With cgroup v2, a container's processes sit in its top cgroup, which then cannot be divided.
_CONTAINER_CGROUP_REMEDY = (
    "Make the container privileged, and run as root. With cgroup v2, run this in it first:\n"
    "  cd /sys/fs/cgroup && mkdir main && xargs -n1 <cgroup.procs >main/cgroup.procs; "
    "echo +cpu +memory +pids >cgroup.subtree_control"
)


@dataclasses.dataclass(frozen=True)
class Host:
    """The facts that decide a remedy."""

    release: str
    place: Place = "host"
    sysctls: Mapping[str, str] = dataclasses.field(default_factory=dict)
    mounts: Sequence[Mount] = ()

    @classmethod
    def inspect(cls) -> Self:
        sysctls = {name: read_setting(f"/proc/sys/{name.replace('.', '/')}") for name in _SYSCTLS}
        return cls(platform.release(), _find_place(), sysctls, read_mounts())

    @property
    def proc_covers(self) -> list[str]:
        """The mounts that hide part of /proc."""
        paths = dict.fromkeys(mount.path for mount in self.mounts)
        return [str(p) for p in paths if Path("/proc") in p.parents and p not in _MOUNT_POINTS]

    def remedy(self) -> str:
        """What to change, once a machine has failed to start."""
        if linux_version(self.release) < OLDEST_LINUX:
            return (
                f"The backend needs Linux 5.11 or later, and this is {self.release}. Upgrade the "
                "kernel, or use the firecracker backend."
            )
        ask = "Ask the cluster's admins to run" if self.place == "slurm" else "Run"
        where = " on the host" if self.place in _CONTAINER_REMEDIES else ""
        if self.sysctls.get("user.max_user_namespaces") == "0":
            return f"{ask} `sudo sysctl user.max_user_namespaces=65536`{where}."
        if self.sysctls.get("kernel.unprivileged_userns_clone") == "0":
            return f"{ask} `sudo sysctl kernel.unprivileged_userns_clone=1`{where}."
        is_restricted = self.sysctls.get(_APPARMOR) == "1"
        if advice := _CONTAINER_REMEDIES.get(self.place):
            on_ubuntu = f"\nOn this Ubuntu host, also run `sudo sysctl {_APPARMOR}=0` (not tried)."
            return advice + on_ubuntu if is_restricted else advice
        if is_restricted:
            return (
                f"AppArmor restricts user namespaces. {ask} this once (not tried on Ubuntu):\n"
                f"  {apparmor_command(GUEST_AGENT)}"
            )
        if self.proc_covers:
            return "Run as root with CAP_SYS_ADMIN, or unmount what covers /proc."
        return "The backend needs a kernel with user namespaces, overlayfs and seccomp."

    def cgroup_remedy(self) -> str:
        return _CGROUP_REMEDIES.get(self.place, _CONTAINER_CGROUP_REMEDY)


def _find_place() -> Place:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "kubernetes"
    if "SLURM_JOB_ID" in os.environ:
        return "slurm"
    if os.path.exists("/run/.containerenv"):
        return "podman"
    return "docker" if os.path.exists("/.dockerenv") else "host"


def apparmor_command(program: Path) -> str:
    """Lets one program make user namespaces. Each installed copy gets a profile of its own."""
    name = "agentenv" + "".join(c if c.isalnum() else "." for c in str(program.parents[2]))
    pattern = "".join(f"\\{c}" if c in '"\\*?[]{}^@' else c for c in str(program))
    profile = f'abi <abi/4.0>, profile {name} "{pattern}" flags=(unconfined) {{ userns, }}'
    return (
        f"printf '%s\\n' {shlex.quote(profile)} | sudo tee /etc/apparmor.d/{name} "
        "| sudo apparmor_parser -r"
    )


@contextmanager
def host_refusals() -> Iterator[None]:
    """For the first machine's start, where a step that fails is one that the host forbids."""
    try:
        yield
    except (StepFailedError, PermissionError) as error:
        host, cause = Host.inspect(), str(error)
        if "mount /proc" in cause and host.proc_covers:
            cause += f", because a mount covers {', '.join(host.proc_covers)}"
        message = f"The namespace backend does not work here: {cause}.\n{host.remedy()}"
        raise HostError(message) from error
