"""The flags of `agentenv serve --api e2b`, and what it prints."""

import argparse
import functools
import json
import re
import secrets
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentenv._host import config
from agentenv._host.network_rules import Rules
from agentenv._host.storage import cache_directory
from agentenv.cli.flags import allowed_domains, listening, machine_options
from agentenv.errors import ArgumentError, host_errors, needs_extra
from agentenv.images.reference import Reference
from agentenv.integrations.admission import is_loopback
from agentenv.integrations.e2b.settings import Settings
from agentenv.sandbox.resolution.machines import choose_backend

if TYPE_CHECKING:
    from agentenv.integrations.e2b.hosts import Hosts

FLAGS = (
    *("state", "registry", "image_metadata", "max_sandboxes", "min_free_memory", "warm"),
    *("certificate", "certificate_key", "ray"),
)

_NOT_FOR_TEMPLATES = ("image", "rootfs", "snapshot_path")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("with --api e2b").add_argument
    add(
        "--state",
        metavar="FOLDER",
        help="for templates and paused sandboxes; default: in the cache",
    )
    add(
        "--registry",
        action="append",
        metavar="HOST",
        help="let clients pull from it; may be repeated",
    )
    add(
        "--image-metadata", metavar="KEY", help="let a sandbox's metadata name its image, under KEY"
    )
    add("--max-sandboxes", type=int, metavar="N", help="that run at once; default: 1000")
    add("--min-free-memory", metavar="SIZE", help="to leave to the host; default: 512M")
    add("--warm", type=int, metavar="N", help="machines kept ready for each template; default: 4")
    add(
        "--ray",
        nargs="?",
        const="auto",
        metavar="ADDRESS",
        help="run the sandboxes on a Ray cluster's nodes; default: this host's cluster",
    )
    add("--certificate", metavar="FILE", help="serve HTTPS, as any host but loopback needs")
    add("--certificate-key", metavar="FILE", help="if the certificate's file lacks it")


def _registry(host: str) -> str:
    reference = Reference.parse(f"{host}/name")
    if not reference or reference.repository.removeprefix("library/") != "name":
        raise ArgumentError(f"--registry takes a host such as docker.io, not {host!r}")
    return reference.registry


def _settings(arguments: argparse.Namespace, key: str) -> Settings:
    given = {**machine_options(arguments), "config": arguments.config}
    options = config.gather_options(given, [*config.VM_OPTIONS, "allowed_domains"])
    network = Rules.parse(allowed_domains(arguments))
    network = network.over(Rules.parse(options.pop("allowed_domains", None)))
    machine = config.VmConfig.take_from(options)
    for name in filter(vars(machine).get, _NOT_FOR_TEMPLATES):
        raise ArgumentError(f"Templates choose the {name}. Try: agentenv image alias base IMAGE")
    most = 1000 if arguments.max_sandboxes is None else arguments.max_sandboxes
    warm = 4 if arguments.warm is None else arguments.warm
    min_free = arguments.min_free_memory or 512
    return Settings(
        key=key,
        backend=choose_backend(machine),
        machine=machine,
        network=network,
        registries=frozenset(map(_registry, arguments.registry or ())),
        image_metadata=arguments.image_metadata or "",
        max_sandboxes=config.whole_number("--max-sandboxes", most, 1, 1 << 16),
        min_free_mib=config.mebibytes("--min-free-memory", min_free, 0, 1 << 30),
        warm=config.whole_number("--warm", warm, 0, 1024),
    )


def _tls(arguments: argparse.Namespace) -> tuple[Path, Path | None] | None:
    if not arguments.certificate:
        if arguments.certificate_key or not is_loopback(arguments.host):
            raise ArgumentError(f"To serve on {arguments.host} with HTTPS, pass --certificate")
        return None
    key = arguments.certificate_key
    key = key and config.as_path("--certificate-key", key)
    return config.as_path("--certificate", arguments.certificate), key


def _hosts(address: str | None) -> "Callable[[Settings], Hosts[Any]]":
    if address is None:
        from agentenv.integrations.e2b.pools import Pools

        return Pools
    with needs_extra("ray"):
        from agentenv.integrations.e2b.cluster.nodes import Nodes, connect

    connect(address or "auto")
    return Nodes


def run(arguments: argparse.Namespace, token: str) -> None:
    with needs_extra("e2b"):
        from agentenv.integrations.e2b.server import serve

    key, tls = token or f"e2b_{secrets.token_hex(20)}", _tls(arguments)
    if not re.fullmatch("e2b_[0-9a-f]+", key):
        warnings.warn("Some E2B SDKs take only a key of e2b_ and hex digits.", stacklevel=1)
    settings = _settings(arguments, key)
    with host_errors("open the cache"):
        folder = config.as_path("--state", arguments.state or cache_directory("e2b"))
    with listening(arguments, "https" if tls else "http") as (listener, url):
        shown = '"$AGENTENV_TOKEN"' if token else key  # Logs are no place for a lasting secret.
        lines = [
            f"Serving the E2B API on {settings.backend}. Where your program runs:",
            f"export E2B_API_URL={url} E2B_SANDBOX_URL={url} E2B_API_KEY={shown}",
        ]
        said = json.dumps({"url": url, "api_key": key}) if arguments.json else "\n".join(lines)
        announce = functools.partial(print, said, file=sys.stdout, flush=True)
        with redirect_stdout(sys.stderr):  # Ray prints its news, and scripts read ours.
            serve(settings, folder, listener, tls, announce, _hosts(arguments.ray))
