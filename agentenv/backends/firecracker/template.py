"""Boots a clean machine once, and keeps its snapshot in the cache."""

import os
import platform
import shutil
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

from agentenv._core import GUEST_AGENT, lib
from agentenv._core.channel import Channel
from agentenv._storage import copy_sparse, file_stamp, fingerprint, path_of, sha256_of
from agentenv.backends.base import MachineSpec
from agentenv.backends.firecracker.host import Firecracker, snapshot_requirements
from agentenv.backends.firecracker.vmm import DISK, FRAMEBUFFER, SCRATCH, VSOCK, ApiRequest, Vmm
from agentenv.backends.framebuffer import Framebuffer
from agentenv.backends.profile import Profile
from agentenv.errors import HostError
from agentenv.images.kernel import modules_for, read_modules, read_vmlinux, write_initramfs

_BOOT_TIMEOUT = 120

# Where Firecracker puts its first pmem device.
_FRAMEBUFFER_ADDRESS = 512 << 30

_KERNEL_ARGUMENTS = [
    "console=ttyS0 loglevel=1",
    "reboot=k panic=-1",  # so that a guest's end is the process's end
    "i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce",
    "transparent_hugepage=never",  # A clone pays for each page that it touches.
]


def shares_framebuffer(spec: MachineSpec, firecracker: Firecracker) -> bool:
    return bool(spec.frame_shape) and firecracker.shares_memory and not spec.jailer


def template_key(spec: MachineSpec, firecracker: Firecracker, kernel: Path) -> str:
    return fingerprint(
        snapshot_requirements(firecracker),
        platform.release(),
        file_stamp(kernel),
        sha256_of(GUEST_AGENT),
        spec.image.digest,
        Profile.of(spec.image.settings),
        spec.vcpus,
        spec.agent_settings(),
        shares_framebuffer(spec, firecracker),
        _KERNEL_ARGUMENTS,
    )


def write_boot_files(kernel: Path, folder: Path) -> None:
    (folder / "vmlinux").write_bytes(read_vmlinux(kernel))
    write_initramfs(folder / "initramfs", GUEST_AGENT, read_modules(modules_for(kernel)))


def boot_requests(spec: MachineSpec, *, shared_framebuffer: bool) -> list[ApiRequest]:
    agent = [
        "vm",
        *spec.agent_settings(),
        f"framebuffer_address={_FRAMEBUFFER_ADDRESS if shared_framebuffer else 0}",
    ]
    source = {
        "kernel_image_path": "vmlinux",
        "initrd_path": "initramfs",
        "boot_args": " ".join([*_KERNEL_ARGUMENTS, "--", *agent]),
    }
    disk = {"drive_id": DISK, "path_on_host": DISK, "is_root_device": False, "is_read_only": True}
    size = {"vcpu_count": spec.vcpus, "mem_size_mib": spec.mem_size_mib}
    requests: list[ApiRequest] = [
        ("PUT", "/machine-config", {**size, "track_dirty_pages": True}),
        ("PUT", "/boot-source", source),
        ("PUT", f"/drives/{DISK}", disk),
        ("PUT", "/vsock", {"guest_cid": 3, "uds_path": VSOCK}),
    ]
    if spec.disk_mib:
        scratch = {"drive_id": SCRATCH, "path_on_host": SCRATCH, "is_read_only": False}
        requests.append(("PUT", f"/drives/{SCRATCH}", {**disk, **scratch}))
    if shared_framebuffer:
        requests.append(
            ("PUT", f"/pmem/{FRAMEBUFFER}", {"id": FRAMEBUFFER, "path_on_host": FRAMEBUFFER})
        )
    return requests


def boot(vmm: Vmm, spec: MachineSpec, boot_files: Path, framebuffer: Framebuffer | None) -> Channel:
    vmm.directory.provide(DISK, spec.image.disk())
    for name in ("vmlinux", "initramfs"):
        vmm.directory.provide(name, boot_files / name)
    if framebuffer:
        vmm.directory.provide(FRAMEBUFFER, path_of(framebuffer.file))
    vmm.send(*boot_requests(spec, shared_framebuffer=bool(framebuffer)))
    vmm.send(("PUT", "/actions", {"action_type": "InstanceStart"}))
    return vmm.connect_guest(renew=True, timeout=_BOOT_TIMEOUT)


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


def build_template(target: Path, vmm: Vmm, spec: MachineSpec, kernel: Path) -> None:
    target.mkdir()
    write_boot_files(kernel, target.parent)
    with ExitStack() as stack:
        if spec.disk_mib:
            scratch = stack.enter_context(vmm.directory.new_disk(SCRATCH))
            _format_scratch(path_of(scratch), spec.disk_mib)
        framebuffer = None
        if spec.frame_shape and shares_framebuffer(spec, vmm.firecracker):
            framebuffer = stack.enter_context(closing(Framebuffer(spec.frame_shape, shared=True)))
        with closing(boot(vmm, spec, target.parent, framebuffer)) as channel:
            channel.require(lib.WIRE_PROFILE, Profile.of(spec.image.settings).encode())
            channel.require(lib.WIRE_START)
            # What this reads from the disk, every clone then finds in shared memory.
            channel.require(lib.WIRE_RUN, b"ls / >/dev/null; cat </dev/null")
            channel.require(lib.WIRE_CLOCK)  # Or every time penalty would count that action.
        # The first diff of a booted VM is whole, with holes where memory was never used.
        diff = vmm.firecracker.takes_diffs_of(spec.mem_size_mib)
        for file in (files := [target / "vmstate", target / "memory"]):
            file.touch()
        vmm.pause_and_snapshot(*files, diff=diff)
        if spec.disk_mib:
            with (target / SCRATCH).open("wb", buffering=0) as kept:
                copy_sparse(scratch, kept)
