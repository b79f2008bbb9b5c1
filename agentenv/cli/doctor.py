"""Say what works on this host, and how to mend what does not."""

import argparse
import json
import os
import platform
import resource
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import agentenv
from agentenv._core import GUEST_AGENT
from agentenv.backends.firecracker.host import find_firecracker, find_kernel, require_kvm
from agentenv.backends.namespace import cgroups
from agentenv.backends.namespace.ids import choose_id_map
from agentenv.backends.selection import firecracker_problem
from agentenv.cli.flags import add_json_flag
from agentenv.vector.episodes import DESCRIPTORS_PER_ENV

_ENOUGH_ENVS = 256


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "limited", "broken"]
    detail: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    findings = [*_firecracker(), *_namespace(), *_limits()]
    working = {finding.check for finding in findings if finding.status == "ok"}
    backend = next((b for b in ("firecracker", "namespace") if f"{b} backend" in working), None)
    if arguments.json:
        print(json.dumps({"auto": backend, "checks": [f._asdict() for f in findings]}, indent=2))
    else:
        for finding in findings:
            print(f"{finding.status:<8} {finding.check:<20} {finding.detail}")
            for line in finding.remedy.splitlines():
                print(textwrap.indent(line, " " * 30))
        print(f'\nbackend="auto" takes {backend}.' if backend else "\nNo backend works here.")
    return 0 if backend else 1


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _in_container() -> bool:
    return any(
        map(os.path.exists, ["/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io"])
    )


def _kvm_remedy() -> str:
    if platform.machine() != "x86_64" or os.path.exists("/sys/module/kvm_pvm"):
        return "Use the namespace backend, or an x86-64 host with hardware virtualisation."
    if os.path.exists("/dev/kvm"):
        return "Run `sudo usermod -aG kvm $USER`, and log in again."
    if _in_container():
        return "Start the container with `--device /dev/kvm`."
    return "Turn on virtualisation in the firmware, or nested virtualisation for a cloud VM."


def _firecracker() -> Iterator[Finding]:
    try:
        require_kvm()
    except agentenv.HostError as error:
        yield Finding("KVM", "broken", str(error), _kvm_remedy())
        return
    yield Finding("KVM", "ok", "/dev/kvm opens.")
    try:
        firecracker = find_firecracker()
        yield Finding("Firecracker", "ok", f"{firecracker.release} at {firecracker.path}")
        yield Finding("guest kernel", "ok", str(find_kernel(None)))
    except agentenv.HostError as error:
        yield Finding("firecracker backend", "broken", str(error))
        return
    if problem := firecracker_problem(retry=True):
        yield Finding("firecracker backend", "broken", problem)
        return
    yield Finding("firecracker backend", "ok", "A guest boots and answers.")
    if not firecracker.shares_memory:
        remedy = "A shared window needs Firecracker 1.14 or later, and 40 physical address bits."
        yield Finding("frames", "limited", "Frames are copied over vsock.", remedy)


def user_namespace_remedy(settings: dict[str, str], *, in_container: bool) -> str:
    """What to change, given the host's sysctls."""
    if settings.get("user.max_user_namespaces") == "0":
        return "Run `sudo sysctl user.max_user_namespaces=65536`."
    if settings.get("kernel.unprivileged_userns_clone") == "0":
        return "Run `sudo sysctl kernel.unprivileged_userns_clone=1`."
    if in_container:
        return (
            "Start the container with `--security-opt seccomp=unconfined\n"
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
        )
    if settings.get("kernel.apparmor_restrict_unprivileged_userns") == "1":
        return (
            "AppArmor restricts user namespaces. Put this in /etc/apparmor.d/agentenv,\n"
            "and run `sudo apparmor_parser -r /etc/apparmor.d/agentenv`:\n"
            "  abi <abi/4.0>,\n"
            f'  profile agentenv "{GUEST_AGENT}" flags=(unconfined) {{ userns, }}'
        )
    return "The backend needs Linux 5.11 or later, with user namespaces and overlayfs."


def _namespace() -> Iterator[Finding]:
    try:
        with agentenv.Sandbox(backend="namespace") as box:
            can_replace_folders = not box.run("rmdir /opt && mkdir /opt").exit_code
    except agentenv.AgentEnvError as error:
        names = [
            "user.max_user_namespaces",
            "kernel.unprivileged_userns_clone",
            "kernel.apparmor_restrict_unprivileged_userns",
        ]
        settings = {name: _read(f"/proc/sys/{name.replace('.', '/')}") for name in names}
        remedy = user_namespace_remedy(settings, in_container=_in_container())
        yield Finding("namespace backend", "broken", str(error).partition(" `agentenv")[0], remedy)
        return
    yield Finding("namespace backend", "ok", "A machine starts and answers.")

    if choose_id_map().count > 1:
        yield Finding("user ids", "ok", "Guests have 65,536.")
    else:
        remedy = "Install uidmap, and give this user 65,536 ids in /etc/subuid and /etc/subgid."
        yield Finding("user ids", "limited", "Guests have only root; chown has no effect.", remedy)
    if not can_replace_folders:
        detail = "A folder of the image cannot be deleted and made again."
        yield Finding("overlay", "limited", detail, "This works from Linux 6.6 on.")
    yield _cgroups()


def _cgroups() -> Finding:
    controllers = cgroups.find_parents()
    remedy = (
        "Run under `systemd-run --user --scope`, with Delegate=cpu memory pids for user@.service."
    )
    if not controllers:
        detail = "None: memory is limited only for each process, and CPU not at all."
        return Finding("cgroups", "limited", detail, remedy)
    if "cpu" not in controllers:
        return Finding(
            "cgroups", "limited", "Memory and processes are limited, but not CPU.", remedy
        )
    return Finding("cgroups", "ok", "Memory, processes and CPU are limited for each machine.")


def _limits() -> Iterator[Finding]:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    yield _room("descriptors", descriptors, DESCRIPTORS_PER_ENV, "Raise `ulimit -Hn`.")
    # An env and its spare each have an agent, the wall's init and a shell.
    if (processes := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        yield _room("processes", processes, 6, "Raise `ulimit -u`.")
    if namespaces := _read("/proc/sys/user/max_mnt_namespaces"):
        yield _room("namespaces", int(namespaces), 4, "Raise the sysctls user.max_*_namespaces.")


def _room(name: str, limit: int, per_env: int, remedy: str) -> Finding:
    detail = f"The limit of {limit:,} is enough for about {limit // per_env:,} envs."
    if limit // per_env >= _ENOUGH_ENVS:
        return Finding(name, "ok", detail)
    return Finding(name, "limited", detail, remedy)
