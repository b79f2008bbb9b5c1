"""A service's volumes, bind mounts, tmpfs, configs and secrets."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentenv._host import config
from agentenv.errors import ArgumentError
from agentenv.tasks.compose.long_syntax import beside, target_of
from agentenv.tasks.compose.project import Project
from agentenv.tasks.compose.values import (
    REACHES_HOST,
    Table,
    flag,
    inside,
    keys,
    mebibytes,
    naming,
    refusal,
    scalar,
)
from agentenv.tasks.containers import Container, Volume

_HARMLESS_TMPFS_OPTION = re.compile(r"|rw|(no)?(suid|dev|atime)|mode=0?1777|[ug]id=0")
_TMPFS_OPTION = re.compile(r"(no)?exec|size=\d+[kmgKMG]?|mode=[0-7]{1,5}|[ug]id=\d{1,5}")


def _is_log_folder(project: Project, source: str) -> bool:
    kinds = ("AGENT_LOGS", "VERIFIER_LOGS", "ARTIFACTS")
    return any(project.variables.given.get(f"HOST_{kind}_PATH") == source for kind in kinds)


def _bind_source(project: Project, mount: Table) -> str | Path:
    options = keys("bind", mount.get("bind"), "create_host_path selinux propagation recursive")
    if options.get("propagation", "private") not in ("private", "rprivate"):
        raise refusal("propagation", REACHES_HOST)
    if _is_log_folder(project, source := config.text("source", mount["source"])):
        return source
    path = inside(project.root, source)
    if not os.path.exists(path) and not flag(options.get("create_host_path", True)):
        raise refusal(path, "does not exist")
    return path


def _volume_name(project: Project, name: str) -> str:
    if _is_log_folder(project, name):
        return name
    declared = project.declared("volumes", name)
    with naming(name):
        if not re.fullmatch(r"[\w.-]+", name):
            raise refusal("the name", "may have only letters, digits and _.-")
        volume = keys("the volume", declared, "name labels driver", "", "external driver_opts")
        if volume.get("driver", "local") != "local":
            raise refusal(f"the driver {volume['driver']}", REACHES_HOST)
    return project.shared_name("volumes", name)


def _grant(project: Project, section: str, target: str, given: Any) -> Volume:
    grant = keys("the entry", given, "source target uid gid mode")
    known = "name labels file environment" + " content" * (section == "configs")
    declared = project.declared(section, grant.get("source"))
    held = keys(grant["source"], declared, known, "driver driver_opts template_driver", "external")
    if "file" in held:  # Compose itself ignores a file's uid, gid and mode.
        if not os.path.exists(path := inside(project.root, beside(project.folder, held["file"]))):
            raise refusal(path, "does not exist")
        return Volume(path, target, True)
    for key, usual in {"uid": ["0"], "gid": ["0"], "mode": [str(0o444), "0444"]}.items():
        if key in grant and scalar(grant[key]) not in usual:
            raise refusal(key)
    content = held.get("content")
    if "environment" in held:
        content = project.variables.get(scalar(held["environment"]))
    if content is None:
        raise refusal(grant["source"], "has no file, no content and no variable that is set")
    return Volume(scalar(content).encode(errors="surrogateescape"), target, True)


def _tmpfs(entry: str) -> str:
    target, _, options = entry.partition(":")
    kept = [each for each in options.split(",") if not _HARMLESS_TMPFS_OPTION.fullmatch(each)]
    for option in itertools.filterfalse(_TMPFS_OPTION.fullmatch, kept):
        raise refusal(f"the tmpfs option {option}")
    return f"{target_of(target)}:{','.join(kept)}".removesuffix(":")


def _mount(project: Project, target: str, given: Table, spare_name: str) -> Volume | str | None:
    """A volume, a tmpfs, or None for what is just the container's own folder."""
    known = "type source target read_only consistency bind volume tmpfs"
    mount = keys("the volume", given, known, "image")
    keys("volume", mount.get("volume"), "labels", "nocopy subpath")
    is_read_only = flag(mount.get("read_only", False))
    if (kind := mount.get("type")) == "tmpfs":
        options = keys("tmpfs", mount.get("tmpfs"), "mode size")
        mode = f"{mode:o}" if isinstance(mode := options.get("mode", 0o1777), int) else mode
        size = f"size={mib}m" if (mib := mebibytes(options.get("size", 0))) else ""
        return _tmpfs(f"{target}:mode={mode},{size},{'ro' if is_read_only else 'rw'}")
    if kind == "bind":
        return Volume(_bind_source(project, mount), target, is_read_only)
    if kind != "volume":
        raise refusal(f"the type {kind}")
    if source := mount.get("source"):
        return Volume(_volume_name(project, scalar(source)), target, is_read_only)
    return Volume(spare_name, target, is_read_only) if spare_name else None


def lenders(service: Table) -> dict[str, bool]:
    """The services of `volumes_from`, and whether each one's volumes become read-only."""
    found = {}
    for entry in config.texts("volumes_from", service.get("volumes_from") or ()):
        name, _, mode = entry.partition(":")
        if name == "container":
            raise refusal(f"volumes_from: {entry}", REACHES_HOST)
        found[name] = config.one_of("mode of volumes_from", mode or "rw", ("ro", "rw")) == "ro"
    return found


def read_mounts(
    project: Project, name: str, service: Table, earlier: Mapping[str, Container], is_lender: bool
) -> Table:
    volumes = {
        volume.target: volume._replace(is_read_only=volume.is_read_only or is_read_only)
        for lender, is_read_only in lenders(service).items()
        for volume in earlier[lender].volumes
        if not isinstance(volume.source, bytes)  # Docker copies those in, and mounts nothing.
    }
    with naming("tmpfs"):
        tmpfs = [*map(_tmpfs, config.texts("tmpfs", service.get("tmpfs", ())))]
    needs_names = is_lender or flag(service.get("read_only", False))
    for target, given in service.get("volumes", {}).items():
        with naming("volumes"):
            mount = _mount(project, target, given, f"anonymous:{name}:{target}" * needs_names)
        volumes.pop(target, None)
        if isinstance(mount, Volume):
            volumes[target] = mount
        elif mount:
            tmpfs.append(mount)
    for section in ("configs", "secrets"):
        for target, given in service.get(section, {}).items():
            with naming(section):
                volumes[target] = _grant(project, section, target, given)
    return {"volumes": tuple(volumes.values()), "tmpfs": tuple(dict.fromkeys(tmpfs))}


def check_nesting(containers: Mapping[str, Container]) -> None:
    """Only equal sources are shared, so neither container would see what the other writes."""
    writers: dict[Path, set[str]] = {}
    for name, container in containers.items():
        for source, _, is_read_only, _ in container.volumes:
            if isinstance(source, Path) and not is_read_only:
                writers.setdefault(source, set()).add(name)
    for inner, names in writers.items():
        for outer in inner.parents:
            for one, other in itertools.product(sorted(names), sorted(writers.get(outer, ()))):
                if one != other:
                    raise ArgumentError(
                        f"volumes: service {one} writes to {inner}, inside {outer} of service "
                        f"{other}; bind the same folder in both, or make one read-only"
                    )


def with_empty_folders(container: Container, root: Path) -> Container:
    """Docker makes an empty folder for a bind mount's missing source."""
    volumes = (
        each._replace(source=f"bind:{each.source.relative_to(root)}")
        if isinstance(each.source, Path) and not os.path.exists(each.source)
        else each
        for each in container.volumes
    )
    return container._replace(volumes=tuple(volumes))
