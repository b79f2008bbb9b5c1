"""Build, list, name and prune images."""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agentenv
from agentenv import config
from agentenv.userns.ids import choose_id_map
from agentenv.userns.files import remove_guest_files
from agentenv.builder.options import BuildOptions
from agentenv.cli.flags import add_json_flag, add_network_flags, allowed_domains
from agentenv.cli.terminal import printable
from agentenv.engine.security_policy import SecurityPolicy
from agentenv.errors import host_errors
from agentenv.images import store
from agentenv.images.aliases import follow_aliases, read_aliases, set_alias
from agentenv.resolution.images import find_image
from agentenv.resolution.machines import choose_backend

Result = tuple[Any, str]  # for --json, and for people


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", required=True)

    def add(name: str, act: Callable[[argparse.Namespace], Result]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=act.__doc__, description=act.__doc__)
        command.set_defaults(act=act)
        add_json_flag(command)
        return command

    build = add("build", _build)
    build.add_argument("source", help="a reference, a recipe's name, debootstrap:SUITE, or a path")
    build.add_argument("-t", "--tag", metavar="NAME", help="give the result this alias")
    build.add_argument("--build-arg", action="append", default=[], metavar="NAME=VALUE")
    build.add_argument("--target", default="", metavar="STAGE", help="default: the last")
    build.add_argument("--context", type=Path, metavar="FOLDER", help="default: the Dockerfile's")
    build.add_argument("--refresh", action="store_true", help="pull and run again, even if cached")
    build.add_argument("--backend", choices=config.BACKENDS, help="where RUN steps run")
    build.add_argument(
        "--memory", default=BuildOptions.mem_size_mib, metavar="SIZE", help="default: 2G"
    )
    add_network_flags(build)

    add("list", _list)
    alias = add("alias", _alias)
    alias.add_argument("name")
    alias.add_argument("image", nargs="?", help="leave it out to remove the alias")
    add("prune", _prune).add_argument(
        "--all", action="store_true", help="also listed images, unless they are tagged"
    )


def run(arguments: argparse.Namespace) -> int:
    with host_errors("use the cache of images"):
        data, text = arguments.act(arguments)
    print(json.dumps(data, indent=2) if arguments.json else printable(text))
    return 0


def _build(arguments: argparse.Namespace) -> Result:
    """Pull or build an image into the cache."""
    if wrong := [each for each in arguments.build_arg if "=" not in each]:
        raise agentenv.ArgumentError(f"--build-arg takes NAME=VALUE, not {wrong[0]!r}")
    options = BuildOptions(
        backend=choose_backend(config.VmConfig(backend=arguments.backend)),
        network=SecurityPolicy.of(allowed_domains(arguments), arguments.policy_file).network.build,
        mem_size_mib=config.mebibytes("--memory", arguments.memory),
        arguments=dict(each.split("=", 1) for each in arguments.build_arg),
        target=arguments.target,
        context=arguments.context,
        refresh=arguments.refresh,
    )
    image_id = store.id_of(find_image(arguments.source, options))
    if arguments.tag:
        set_alias(arguments.tag, image_id)
    return {"id": image_id}, image_id


def _list(arguments: argparse.Namespace) -> Result:
    """Show the images in the cache, and the aliases."""
    images, aliases = store.listings(), read_aliases()
    lines = [f"{'ID':<21}{'MiB':>7}  SOURCE"]
    lines += [f"{row.id[:19]:<21}{row.size / 2**20:>7,.0f}  {row.source}" for row in images]
    lines += [f"alias {name} = {target}" for name, target in aliases.items()]
    return {"images": [row._asdict() for row in images], "aliases": aliases}, "\n".join(lines)


def _alias(arguments: argparse.Namespace) -> Result:
    """Let a name, such as ubuntu:24.04, stand for another image."""
    name, target = arguments.name, config.image_beside(Path.cwd(), arguments.image)
    before = read_aliases().get(name)
    set_alias(name, target)
    try:
        follow_aliases(name)
    except agentenv.ArgumentError:
        set_alias(name, before)
        raise
    return {"name": name, "image": target}, f"{name} = {target}" if target else f"Removed {name}"


def _prune(arguments: argparse.Namespace) -> Result:
    """Delete downloads, the steps of builds, and images that newer ones have replaced."""
    keep = [target for target in read_aliases().values() if target.startswith("sha256:")]
    keep += [] if arguments.all else [row.id for row in store.listings()]
    removed = store.prune(keep, functools.partial(remove_guest_files, ids=choose_id_map()))
    return {"removed": len(removed)}, f"Removed {len(removed)} images and steps."
