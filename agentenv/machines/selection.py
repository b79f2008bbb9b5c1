"""Chooses the backend and the sizes that the user left open."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence

from agentenv._host.config import BACKENDS, VmConfig, one_of
from agentenv._host.frozen import Frozen
from agentenv._host.storage import build_once, cache_directory
from agentenv.errors import ArgumentError, HostError, MachineError, host_errors
from agentenv.images.image import Image
from agentenv.machines.base import MachineSpec
from agentenv.machines.firecracker.host import find_firecracker, find_kernel, require_kvm
from agentenv.machines.firecracker.template import machine_key
from agentenv.machines.namespace.disks import can_use_folder
from agentenv.machines.namespace.quotas import unenforced_quotas
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.provisioner import temporary_machine

FindImage = Callable[[VmConfig], Image]  # for the guest that tries Firecracker

DEFAULT_DISK_MIB = 10 << 10

# An image that asks for no more memory, as `minimal` does, is for work that writes little.
_SMALL_IMAGE_MIB = 256

_warned = False


def _default_disk_mib(backend: str, images: Sequence[Image]) -> int | None:
    is_small = all(image.settings.mem_size_mib <= _SMALL_IMAGE_MIB for image in images)
    return (
        None if is_small or (backend == "namespace" and not can_use_folder()) else DEFAULT_DISK_MIB
    )


def machine_spec(
    config: VmConfig, backend: str, image: Image, others: Mapping[str, Image] = Frozen()
) -> MachineSpec:
    """`others` has the images of its mounts and sidecars, by what the config calls them."""
    mounts, sidecars = config.mounts or Frozen(), config.sidecars
    numbers = {each: n for n, each in enumerate(dict.fromkeys(others.values()), 1)}
    running = [image, *(others[name] for name in sidecars.values())]
    mem_size_mib = config.mem_size_mib or sum(each.settings.mem_size_mib for each in running)
    spec = MachineSpec(
        backend=backend,
        image=image,
        vcpus=config.vcpus or 1,
        mem_size_mib=mem_size_mib,
        max_processes=config.max_processes or min(mem_size_mib, 4096),
        disk_mib=config.disk_mib or _default_disk_mib(backend, running),
        kernel_image=config.kernel_image,
        frame_shape=config.frame_shape,
        cpu_affinity=config.cpu_affinity,
        jailer=config.jailer or 0,
        recycle=config.recycle is not False,
        copy_on_write=config.copy_on_write,
        other_images=tuple(numbers),
        mounts=tuple((path, numbers[others[name]]) for path, name in sorted(mounts.items())),
        sidecars=tuple((service, numbers[others[name]]) for service, name in sidecars.items()),
    )
    if backend == "namespace":
        for shortfall in unenforced_quotas(config, spec):
            warnings.warn(f"This host cannot enforce {shortfall}", RuntimeWarning, stacklevel=2)
    return spec


def choose_backend(config: VmConfig, find_image: FindImage) -> str:
    global _warned
    default = os.environ.get("AGENTENV_BACKEND") or "auto"
    backend = config.backend or one_of("AGENTENV_BACKEND", default, BACKENDS)
    if config.kernel_image or config.rootfs or config.jailer:
        if backend == "namespace":
            raise ArgumentError("kernel_image, rootfs and jailer need the firecracker backend")
        return "firecracker"
    if backend != "auto":
        return backend
    if not (failure := firecracker_error(find_image)):
        return "firecracker"
    if not _warned:
        _warned = True
        warnings.warn(
            f"agentenv is using the namespace backend, which shares this host's kernel. {failure} "
            "To choose it without this warning, pass backend or set AGENTENV_BACKEND=namespace.",
            RuntimeWarning,
            stacklevel=2,
        )
    return "namespace"


def firecracker_error(find_image: FindImage, *, retry: bool = False) -> str | None:
    """Why no guest boots here, or None if one does. The verdict of a real boot is cached."""
    try:
        require_kvm()
        config = VmConfig(backend="firecracker")
        spec = machine_spec(config, "firecracker", find_image(config))
        with host_errors("try Firecracker"):
            key = machine_key(spec, find_firecracker(), find_kernel(None))
            note = cache_directory("verdicts") / key
            if retry:
                note.unlink(missing_ok=True)
            return build_once(note, lambda to: to.write_text(_try_guest(spec))).read_text() or None
    except HostError as error:
        return str(error)


def _try_guest(spec: MachineSpec) -> str:
    try:
        with temporary_machine(LaunchSpec(spec)):
            return ""
    except MachineError as error:
        return f"No Firecracker guest boots here ({error}). `agentenv doctor` tries again."
