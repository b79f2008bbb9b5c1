"""Install Firecracker and a stock guest kernel into the cache. Needs no root."""

import argparse
import json
import os
import platform
from pathlib import Path

from agentenv.backends.firecracker.host import find_firecracker, require_kvm
from agentenv.cli.flags import add_json_flag
from agentenv.errors import HostError
from agentenv.images.downloads import install_firecracker, install_kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--firecracker-archive",
        type=Path,
        metavar="FILE",
        help="the pinned release's .tgz, if it was downloaded elsewhere",
    )
    parser.add_argument("--if-kvm", action="store_true", help="do nothing if KVM cannot be used")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    report = _install(arguments.firecracker_archive, only_if_kvm=arguments.if_kvm)
    lines = (f"{name}: {value}" for name, value in report.items())
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(lines))
    return 0


def _install(archive: Path | None, *, only_if_kvm: bool) -> dict[str, str]:
    try:
        require_kvm()
    except HostError as error:
        if only_if_kvm:
            return {"firecracker": f"not installed. {error}"}
        if platform.machine() != "x86_64":
            raise
    kernel = install_kernel()
    if archive or not os.environ.get("AGENTENV_FIRECRACKER"):
        install_firecracker(archive)
    firecracker = find_firecracker()
    return {
        "kernel": str(kernel),
        "firecracker": str(firecracker.path),
        "version": firecracker.release,
    }
