"""Boots a machine, and writes the snapshot that clean machines are restored from."""

import functools
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from agentenv._core import GUEST_AGENT, lib
from agentenv._core.channel import Channel
from agentenv._host.storage import copy_sparse, file_stamp, fingerprint, path_of, sha256_of
from agentenv.errors import HostError, MachineError
from agentenv.images.firecracker.kernel import (
    features_of,
    modules_for,
    read_modules,
    read_vmlinux,
    write_initramfs,
)
from agentenv.machines.base import MachineSpec
from agentenv.machines.firecracker.devices import Device, guest_paths
from agentenv.machines.firecracker.host import Firecracker, snapshot_requirements
from agentenv.machines.firecracker.vmm import FRAMEBUFFER, SCRATCH, VSOCK, ApiRequest, Vmm
from agentenv.machines.framebuffer import Framebuffer
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.profile import Profile
from agentenv.machines.guest.state import GuestState

_DEBIAN_KERNEL_MIB = 96  # A kernel of the user's own may need less.
_BOOT_TIMEOUT = 120

# Where Firecracker puts its first pmem device.
_FRAMEBUFFER_ADDRESS = 512 << 30

_KERNEL_ARGUMENTS = [
    "console=ttyS0 loglevel=1",
    "reboot=k panic=-1",  # so that a guest's end is the process's end
    "i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce",
    "transparent_hugepage=never",  # A clone pays for each page that it touches.
]

# What these read from the disk, every clone then finds in shared memory.
_WARM_FOLDER = "/dev/shm/warm"
_WARM_UP = f"""
    cd {_WARM_FOLDER} && echo 'def test(): pass' >test_warm.py || exit
    export TMPDIR=$PWD HOME=$PWD
    for program in git grep sed awk find sort head tail; do $program --version; done
    "$(command -v python || command -v python3)" -m pytest test_warm.py
"""


def shares_framebuffer(spec: MachineSpec, firecracker: Firecracker) -> bool:
    return bool(spec.frame_shape) and firecracker.shares_memory and not spec.jailer


@functools.cache
def _agent_digest() -> str:
    return sha256_of(GUEST_AGENT)


def machine_key(spec: MachineSpec, firecracker: Firecracker, kernel: Path) -> str:
    """All that a template depends on, but for its image and the devices that serve that."""
    return fingerprint(
        snapshot_requirements(firecracker),
        platform.release(),
        file_stamp(kernel),
        sorted(features_of(kernel)),
        _agent_digest(),
        spec.vcpus,
        spec.agent_settings(),
        shares_framebuffer(spec, firecracker),
        _KERNEL_ARGUMENTS,
    )


def write_boot_files(kernel: Path, folder: Path, *, with_pmem: bool = False) -> None:
    (folder / "vmlinux").write_bytes(read_vmlinux(kernel))
    modules = read_modules(modules_for(kernel), with_pmem=with_pmem)
    write_initramfs(folder / "initramfs", GUEST_AGENT, modules)


def boot_requests(
    spec: MachineSpec, devices: Sequence[Device], *, shared_framebuffer: bool, has_balloon: bool
) -> list[ApiRequest]:
    pmem = sorted(device.name for device in devices if device.pmem_bytes)
    agent = [
        "vm",
        *spec.agent_settings(),
        f"framebuffer_address={_FRAMEBUFFER_ADDRESS if shared_framebuffer else 0}",
        f"pmem_layers={len(pmem)}",
    ]
    source = {
        "kernel_image_path": "vmlinux",
        "initrd_path": "initramfs",
        "boot_args": " ".join([*_KERNEL_ARGUMENTS, "--", *agent]),
    }
    size = {"vcpu_count": spec.vcpus, "mem_size_mib": spec.mem_size_mib}
    requests: list[ApiRequest] = [
        ("PUT", "/machine-config", {**size, "track_dirty_pages": True}),
        ("PUT", "/boot-source", source),
        ("PUT", "/vsock", {"guest_cid": 3, "uds_path": VSOCK}),
    ]
    drives = [device.name for device in devices if not device.pmem_bytes]
    for name in [SCRATCH, *drives] if spec.disk_mib else drives:
        drive = {"drive_id": name, "path_on_host": name, "is_root_device": False}
        requests.append(("PUT", f"/drives/{name}", {**drive, "is_read_only": name != SCRATCH}))
    for name in [FRAMEBUFFER] if shared_framebuffer else pmem:
        device = {"id": name, "path_on_host": name, "read_only": name != FRAMEBUFFER}
        requests.append(("PUT", f"/pmem/{name}", device))
    if has_balloon:  # It never inflates. It only reports the pages that the guest has freed.
        balloon = {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True}
        requests.append(("PUT", "/balloon", balloon))
    return requests


def boot(
    vmm: Vmm,
    spec: MachineSpec,
    disks: Mapping[Device, Path],
    boot_files: Path,
    framebuffer: Framebuffer | None = None,
    *,
    has_balloon: bool = False,
) -> Channel:
    """As far as a guest agent that waits for its image."""
    for device, disk in disks.items():
        vmm.directory.provide(device.name, device.provide(disk))
    for name in ("vmlinux", "initramfs"):
        vmm.directory.provide(name, boot_files / name)
    if framebuffer:
        vmm.directory.provide(FRAMEBUFFER, path_of(framebuffer.file))
    options = {"shared_framebuffer": bool(framebuffer), "has_balloon": has_balloon}
    vmm.send(*boot_requests(spec, list(disks), **options))
    try:
        vmm.send(("PUT", "/actions", {"action_type": "InstanceStart"}))
        return vmm.connect_guest(renew=True, timeout=_BOOT_TIMEOUT)
    except MachineError as error:
        if spec.mem_size_mib >= _DEBIAN_KERNEL_MIB:
            raise
        raise MachineError(
            f"A VM with mem_size_mib={spec.mem_size_mib} did not boot. Debian's kernel needs "
            f"about {_DEBIAN_KERNEL_MIB} MiB.\n{error}"
        ) from None


def enter_image(
    channel: Channel, spec: MachineSpec, devices: Sequence[Device], *, warms_up: bool = False
) -> None:
    """Mount it, and start its shell."""
    guest = GuestClient(channel, GuestState())
    guest.attach_image(guest_paths(devices, spec.images, has_scratch=bool(spec.disk_mib)))
    guest.mount_images(spec.mounts)
    guest.set_profile(Profile.of(spec.image.settings))
    if warms_up:  # On a read-only root, and in a container that then ends, so it leaves no trace.
        guest.make_directories([_WARM_FOLDER], 0o777)
        guest.start_shell(["/"])
        guest.run(f"({_WARM_UP}) >/dev/null 2>&1 </dev/null", _BOOT_TIMEOUT, 128)
        guest.remove(_WARM_FOLDER)
    guest.start_shell()
    guest.run("ls / >/dev/null; cat </dev/null", _BOOT_TIMEOUT, 128)
    channel.require(lib.WIRE_CLOCK)  # Or every time penalty would count those actions.


def _format_scratch(path: Path, size_mib: int) -> None:
    """With no journal and no tables written yet, it is nearly all holes, and quick to copy."""
    if not (mke2fs := shutil.which("mke2fs", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")):
        raise HostError("A private disk on Firecracker needs mke2fs: install e2fsprogs")
    with path.open("wb") as file:
        file.truncate(size_mib << 20)
    options = "-q -t ext4 -b 4096 -m 0 -O ^has_journal,^resize_inode,sparse_super2"
    options += " -E lazy_itable_init=1,nodiscard,num_backup_sb=0"
    done = subprocess.run(
        [mke2fs, *options.split(), path], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise HostError(f"Could not format the private disk: {done.stderr.strip()}")


def build_template(
    target: Path,
    vmm: Vmm,
    spec: MachineSpec,
    kernel: Path,
    disks: Mapping[Device, Path],
    prepare: Callable[[Channel], object],
) -> None:
    """`prepare` gets the booted guest before its snapshot."""
    target.mkdir()
    write_boot_files(kernel, target.parent, with_pmem=any(each.pmem_bytes for each in disks))
    with ExitStack() as stack:
        if spec.disk_mib:
            scratch = stack.enter_context(vmm.directory.new_disk(SCRATCH))
            _format_scratch(path_of(scratch), spec.disk_mib)
        framebuffer = None
        if spec.frame_shape and shares_framebuffer(spec, vmm.firecracker):
            framebuffer = stack.enter_context(closing(Framebuffer(spec.frame_shape, shared=True)))
        has_balloon = vmm.firecracker.reports_free_pages and "balloon" in features_of(kernel)
        channel = boot(vmm, spec, disks, target.parent, framebuffer, has_balloon=has_balloon)
        with closing(channel):
            prepare(channel)
        # The first diff of a booted VM is whole, with holes where memory was never used.
        diff = vmm.firecracker.takes_diffs_of(spec.mem_size_mib)
        for file in (files := [target / "vmstate", target / "memory"]):
            file.touch()
        vmm.pause_and_snapshot(*files, diff=diff)
        if spec.disk_mib:
            with (target / SCRATCH).open("wb", buffering=0) as kept:
                copy_sparse(scratch, kept)
