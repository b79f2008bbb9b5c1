"""Install Firecracker and a stock guest kernel into the cache. Needs no root."""

import argparse
import os
import platform
from pathlib import Path

from agentenv.cli.flags import add_json_flag
from agentenv.cli.output import print_result
from agentenv.errors import ArgumentError, HostError
from agentenv.images.firecracker.downloads import (
    install_firecracker,
    install_kernel,
    install_other_firecracker,
)
from agentenv.machines.firecracker.host import find_firecracker, inspect_firecracker, require_kvm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--firecracker-archive",
        type=Path,
        metavar="FILE",
        help="a release's .tgz, if it was downloaded elsewhere",
    )
    parser.add_argument(
        "--firecracker-sha256",
        metavar="HASH",
        help="that file's published hash, if it is not the pinned release",
    )
    parser.add_argument(
        "--kernel",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a guest kernel's package, folder or vmlinuz; repeat it for a package of modules",
    )
    parser.add_argument("--if-kvm", action="store_true", help="do nothing if KVM cannot be used")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    report = _install(arguments)
    lines = (f"{name}: {value}" for name, value in report.items())
    print_result(arguments, report, "\n".join(lines))
    return 0


def _install(arguments: argparse.Namespace) -> dict[str, str]:
    archive, sha256 = arguments.firecracker_archive, arguments.firecracker_sha256
    if sha256 and not archive:
        raise ArgumentError("--firecracker-sha256 needs --firecracker-archive")
    try:
        require_kvm()
    except HostError as error:
        if arguments.if_kvm:
            return {"firecracker": f"not installed. {error}"}
        if platform.machine() != "x86_64":
            raise
    kernel = install_kernel(arguments.kernel)
    if sha256:
        install_other_firecracker(archive, sha256, inspect_firecracker)
    elif archive or not os.environ.get("AGENTENV_FIRECRACKER"):
        install_firecracker(archive)
    firecracker = find_firecracker()
    return {
        "kernel": str(kernel),
        "firecracker": str(firecracker.path),
        "version": firecracker.release,
    }
