"""Turns what the user asked for into a spec, getting its image."""

from collections.abc import Sequence

from agentenv._host.config import VmConfig
from agentenv._host.network_rules import Allowlist
from agentenv.builder.options import BuildOptions
from agentenv.errors import ArgumentError
from agentenv.images.image import Image, disk_image
from agentenv.machines import selection
from agentenv.machines.base import MachineSpec
from agentenv.sandbox.resolution.images import find_image, prepared


def choose_backend(config: VmConfig) -> str:
    return selection.choose_backend(config, image_for)


def build_options(config: VmConfig, build_network: Allowlist | None) -> BuildOptions:
    return BuildOptions(
        choose_backend(config),
        config.kernel_image,
        build_network,
        max(config.mem_size_mib or 0, BuildOptions.mem_size_mib),
        jailer=config.jailer or 0,
    )


def image_for(config: VmConfig, build_network: Allowlist | None = None) -> Image:
    """This pulls or builds it, if the cache lacks it."""
    return find_image(config.image or "minimal", build_options(config, build_network))


def resolve(
    config: VmConfig,
    build_network: Allowlist | None = None,
    scripts: Sequence[str] = (),
    mounts_of: MachineSpec | None = None,
) -> MachineSpec:
    """It takes the mounts' images from `mounts_of`, so that all of an env's tasks get the same."""
    if config.rootfs and config.image:
        raise ArgumentError("Give either image or rootfs, not both")
    if config.kernel_image and not config.kernel_image.is_file():
        raise ArgumentError(f"kernel_image {config.kernel_image} is not a file")
    backend = choose_backend(config)
    image = disk_image(config.rootfs) if config.rootfs else image_for(config, build_network)
    if scripts:
        image = prepared(image, scripts, build_options(config, None))
    mounts, others = config.mounts or {}, {}
    if mounts and mounts_of:
        others = {mounts[path]: mounts_of.images[number] for path, number in mounts_of.mounts}
    for name in (*mounts.values(), *config.sidecars.values()):
        if name not in others:
            others[name] = find_image(name, build_options(config, build_network))
    return selection.machine_spec(config, backend, image, others)
