"""Say what works on this host, and how to mend what does not."""

import argparse
import json
import os
import platform
import resource
import textwrap
from collections.abc import Iterator
from typing import Literal, NamedTuple

import agentenv
from agentenv._host.config import BACKENDS
from agentenv._host.kernel import read_setting, require_system_calls
from agentenv._host.mounts import mount_of
from agentenv._host.storage import cache_directory
from agentenv._host.userns.diagnosis import Host
from agentenv._host.userns.ids import choose_id_map
from agentenv.cli.flags import add_json_flag
from agentenv.engine.local import DESCRIPTORS_PER_ENV
from agentenv.errors import host_errors
from agentenv.images.cache import inventory
from agentenv.images.firecracker.kernel import features_of
from agentenv.machines.firecracker.host import (
    creates_vms_slowly,
    find_firecracker,
    find_kernel,
    require_kvm,
)
from agentenv.machines.namespace import cgroups
from agentenv.machines.selection import firecracker_error
from agentenv.sandbox.resolution.machines import image_for

_ENOUGH_ENVS = 256


class Finding(NamedTuple):
    """One line of the report."""

    check: str
    status: Literal["ok", "limited", "broken"]
    detail: str
    remedy: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    host = Host.inspect()
    findings = [_kernel(host), *_firecracker(host), *_namespace(host), _cache(), *_limits()]
    working = {finding.check for finding in findings if finding.status == "ok"}
    backend = next((name for name in BACKENDS if f"{name} backend" in working), None)
    if arguments.json:
        print(json.dumps({"auto": backend, "checks": [f._asdict() for f in findings]}, indent=2))
    else:
        for finding in findings:
            print(f"{finding.status:<8} {finding.check:<20} {finding.detail}")
            for line in finding.remedy.splitlines():
                print(textwrap.indent(line, " " * 30))
        print(f'\nbackend="auto" takes {backend}.' if backend else "\nNo backend works here.")
    return 0 if backend else 1


def _kernel(host: Host) -> Finding:
    try:
        require_system_calls()
    except agentenv.HostError as error:
        return Finding("host kernel", "broken", str(error))
    return Finding("host kernel", "ok", f"Linux {host.release}")


def _cache() -> Finding:
    try:
        with host_errors("open the cache"):
            folder, (used, limit) = cache_directory(), inventory.fullness()
    except agentenv.ArgumentError as error:
        return Finding("cache", "broken", str(error))
    except agentenv.HostError as error:
        return Finding("cache", "broken", str(error), "Point AGENTENV_HOME at a folder of yours.")
    if not (mount := mount_of(folder)).may_be_shared:
        sizes = f"{used / 2**30:,.1f} GiB of images, with a limit of {limit / 2**30:,.1f} GiB"
        return Finding("cache", "ok", f"{folder} holds {sizes}.")
    detail = (
        f"{folder} is on {mount.kind}. Hosts can share it, but no image is evicted or pruned, and "
        "with 65,536 user ids, `namespace` unpacks each image into TMPDIR on every run."
    )
    return Finding("cache", "limited", detail, "Point AGENTENV_HOME at a local disk.")


def _kvm_remedy(host: Host) -> str:
    if platform.machine() != "x86_64" or os.path.exists("/sys/module/kvm_pvm"):
        return "Use the namespace backend, or an x86-64 host with hardware virtualisation."
    if host.place == "slurm":
        return "Ask the cluster's admins to let jobs open /dev/kvm, or use the namespace backend."
    if os.path.exists("/dev/kvm"):
        return "Run `sudo usermod -aG kvm $USER`, and log in again."
    if host.place == "kubernetes":
        return "Give the pod /dev/kvm by a device plugin, or make it privileged (not tried)."
    if host.place != "host":
        return "Start the container with `--device /dev/kvm` (not tried)."
    return "Turn on virtualisation in the firmware, or nested virtualisation for a cloud VM."


def _guest_kernel() -> Finding:
    features = features_of(kernel := find_kernel(None))
    if "erofs" not in features:
        detail = f"{kernel} has no EROFS, so each image is stored whole, and boots once."
    elif "veth" not in features:
        detail = f"{kernel} has no veth, so there are no sidecars, and no way out but the proxy."
    else:
        return Finding("guest kernel", "ok", str(kernel))
    return Finding("guest kernel", "limited", detail, "Run `agentenv setup`.")


def _firecracker(host: Host) -> Iterator[Finding]:
    try:
        require_kvm()
    except agentenv.HostError as error:
        yield Finding("KVM", "broken", str(error), _kvm_remedy(host))
        return
    yield Finding("KVM", "ok", "/dev/kvm opens.")
    try:
        firecracker = find_firecracker()
        yield Finding("Firecracker", "ok", f"{firecracker.release} at {firecracker.path}")
        yield _guest_kernel()
    except agentenv.HostError as error:
        yield Finding("firecracker backend", "broken", str(error))
        return
    if failure := firecracker_error(image_for, retry=True):
        yield Finding("firecracker backend", "broken", failure)
        return
    yield Finding("firecracker backend", "ok", "A guest boots and answers.")
    if not firecracker.shares_memory:
        remedy = (
            "A shared framebuffer needs Firecracker 1.14 or later, and 40 physical address bits."
        )
        yield Finding("frames", "limited", "Frames are copied over vsock.", remedy)
    nx_huge_pages = read_setting("/sys/module/kvm/parameters/nx_huge_pages")
    if creates_vms_slowly(host.release, host.mounts, nx_huge_pages):
        remedy = (
            "Run `sudo mount -o remount,favordynmods /sys/fs/cgroup`; with cgroup v1, boot with\n"
            "cgroup_favordynmods=true. Or, if the CPU is not affected by iTLB multihit, boot with\n"
            "kvm.nx_huge_pages=never."
        )
        yield Finding("VM creation", "limited", "On Linux 6.1, each VM is slow to create.", remedy)


def _namespace(host: Host) -> Iterator[Finding]:
    try:
        with agentenv.Sandbox(backend="namespace") as box:
            can_replace_folders = not box.run("rmdir /opt && mkdir /opt").exit_code
    except agentenv.AgentEnvError as error:
        detail, _, remedy = str(error).partition("\n")
        yield Finding("namespace backend", "broken", detail, remedy)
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
    if not read_setting("/proc/sys/kernel/ns_last_pid"):
        detail = "A verifier sees the policy's processes under other pids."
        yield Finding("pids", "limited", detail, "Use a kernel with CONFIG_CHECKPOINT_RESTORE.")
    yield _cgroups(host.cgroup_remedy())


def _cgroups(remedy: str) -> Finding:
    controllers = cgroups.find_parents()
    if not controllers:
        detail = "None: CPU is not limited, and memory only by polling, so it can overshoot."
        return Finding("cgroups", "limited", detail, remedy)
    if "cpu" not in controllers:
        detail = "Memory and processes are limited, but not CPU."
        return Finding("cgroups", "limited", detail, remedy)
    return Finding("cgroups", "ok", "Memory, processes and CPU are limited for each machine.")


def _limits() -> Iterator[Finding]:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    yield _room("descriptors", descriptors, DESCRIPTORS_PER_ENV, "Raise `ulimit -Hn`.")
    # An env and its spare each have an agent, a container's init and a shell.
    if (processes := resource.getrlimit(resource.RLIMIT_NPROC)[0]) != resource.RLIM_INFINITY:
        yield _room("processes", processes, 6, "Raise `ulimit -u`.")
    if namespaces := read_setting("/proc/sys/user/max_mnt_namespaces"):
        yield _room("namespaces", int(namespaces), 4, "Raise the sysctls user.max_*_namespaces.")


def _room(name: str, limit: int, per_env: int, remedy: str) -> Finding:
    detail = f"The limit of {limit:,} is enough for about {limit // per_env:,} envs."
    if limit // per_env >= _ENOUGH_ENVS:
        return Finding(name, "ok", detail)
    return Finding(name, "limited", detail, remedy)
