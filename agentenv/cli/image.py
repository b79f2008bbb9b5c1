"""Build, pull, list, name and remove images."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agentenv
from agentenv._host import config
from agentenv.builder.options import BuildOptions, parse_secret
from agentenv.cli.flags import (
    add_json_flag,
    add_network_flags,
    add_parsers_flag,
    allowed_domains,
    parsers,
)
from agentenv.cli.output import print_result
from agentenv.cli.pulling import pull_all
from agentenv.engine.security_policy import SecurityPolicy
from agentenv.errors import host_errors
from agentenv.images.aliases import follow_aliases, read_aliases, set_alias
from agentenv.images.cache import catalog, inventory
from agentenv.images.cache.folders import leasing
from agentenv.sandbox.resolution.images import cached_ids, find_image
from agentenv.sandbox.resolution.machines import choose_backend

Result = tuple[dict[str, Any], str]  # for --json, and for people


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
    build.add_argument(
        "--secret", action="append", default=[], metavar="id=NAME,src=FILE", help="or env=VARIABLE"
    )
    build.add_argument("--target", default="", metavar="STAGE", help="default: the last")
    build.add_argument("--context", type=Path, metavar="FOLDER", help="default: the Dockerfile's")
    build.add_argument("--refresh", action="store_true", help="pull and run again, even if cached")
    build.add_argument("--backend", choices=config.BACKENDS, help="where RUN steps run")
    build.add_argument(
        "--memory", default=BuildOptions.mem_size_mib, metavar="SIZE", help="default: 2G"
    )
    add_network_flags(build)

    pull = add("pull", _pull)
    pull.add_argument("sources", nargs="*", metavar="SOURCE", help="an image, or a path of tasks")
    pull.add_argument("--tasks", action="append", default=[], metavar="PATH", help="never an image")
    pull.add_argument("--backend", choices=config.BACKENDS, help="where RUN steps run")
    add_parsers_flag(pull)
    add_network_flags(pull)

    add("list", _list)
    remove = add("remove", _remove)
    remove.add_argument("images", nargs="+", metavar="IMAGE", help="a name or an id")
    alias = add("alias", _alias)
    alias.add_argument("name")
    alias.add_argument("image", nargs="?", help="leave it out to remove the alias")
    add("prune", _prune).add_argument(
        "--all", action="store_true", help="also listed images, unless they are tagged"
    )


def run(arguments: argparse.Namespace) -> int:
    with host_errors("use the cache of images"):
        data, text = arguments.act(arguments)
    print_result(arguments, data, text)
    return int(bool(data.get("failed")))


def _build(arguments: argparse.Namespace) -> Result:
    """Pull or build an image into the cache."""
    if wrong := [each for each in arguments.build_arg if "=" not in each]:
        raise agentenv.ArgumentError(f"--build-arg takes NAME=VALUE, not {wrong[0]!r}")
    network = SecurityPolicy.of(allowed_domains(arguments), arguments.policy_file).network.build
    options = BuildOptions(
        backend=choose_backend(config.VmConfig(backend=arguments.backend)),
        network=network,
        mem_size_mib=config.mebibytes("--memory", arguments.memory),
        arguments=dict(each.split("=", 1) for each in arguments.build_arg),
        target=arguments.target,
        context=arguments.context,
        refresh=arguments.refresh,
        secrets=dict(map(parse_secret, arguments.secret)),
        keeps=bool(network or arguments.secret),
    )
    with leasing():  # so that it is not evicted before it has its tag
        image_id = find_image(arguments.source, options).id
        if arguments.tag:
            set_alias(arguments.tag, image_id)
    return {"id": image_id}, image_id


def _pull(arguments: argparse.Namespace) -> Result:
    """Get images into the cache, or all those that some tasks need, several at a time."""
    if not (arguments.sources or arguments.tasks):
        raise agentenv.ArgumentError("Name at least one image, or a path of tasks")
    policy = SecurityPolicy.of(allowed_domains(arguments), arguments.policy_file)
    backend = choose_backend(config.VmConfig(backend=arguments.backend))
    pulled = pull_all(arguments.sources, arguments.tasks, backend, policy, parsers(arguments))
    lines = [f"{image_id[:19]}  {name}" for name, image_id in pulled.ids.items()]
    lines += [f"failed: {error}" for error in pulled.failed.values()]
    if pulled.evicted:
        lines.append(
            f"{len(pulled.evicted)} of them were evicted again, as they do not all fit in the "
            "cache. They will be pulled when they are needed; or raise AGENTENV_CACHE_LIMIT."
        )
    data = {"images": pulled.ids, "failed": pulled.failed, "evicted": pulled.evicted}
    return data, "\n".join(lines) or "These tasks have no images of their own."


def _list(arguments: argparse.Namespace) -> Result:
    """Show the images in the cache, and the aliases."""
    images, aliases, (used, limit) = inventory.listings(), read_aliases(), inventory.fullness()
    lines = [f"{'ID':<21}{'MiB':>7}{'SHARED':>9}{'OWN':>10}  SOURCE"]
    for row in images:
        size, shared, own = (each / 2**20 for each in (row.size, row.shared, row.own))
        lines.append(f"{row.id[:19]:<21}{size:>7,.0f}{shared:>9,.0f}{own:>10,.1f}  {row.source}")
    lines += [f"alias {name} = {target}" for name, target in aliases.items()]
    lines.append(f"The cache holds {used / 2**20:,.0f} MiB. Its limit is {limit / 2**20:,.0f} MiB.")
    data = {"images": [row._asdict() for row in images], "aliases": aliases}
    return {**data, "usage": used, "limit": limit}, "\n".join(lines)


def _remove(arguments: argparse.Namespace) -> Result:
    """Delete images with their tags, and the layers that no other image has."""
    ids = sorted({image_id for name in arguments.images for image_id in cached_ids(name)})
    for image_id in ids:
        inventory.remove(image_id)
        for name, target in read_aliases().items():
            if target.startswith("sha256:") and image_id.startswith(target):
                set_alias(name, None)
    return {"removed": ids}, "\n".join(f"Removed {image_id[:19]}" for image_id in ids)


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
    """Delete the steps of builds, and images that newer ones have replaced."""
    keep = catalog.tagged_ids()
    keep.update(() if arguments.all else (row.id for row in inventory.listings()))
    removed = inventory.prune(keep)
    return {"removed": removed}, f"Removed {removed} layers."
