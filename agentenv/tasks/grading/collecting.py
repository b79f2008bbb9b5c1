"""Takes evidence from a task's containers: it runs hooks there, and copies sidecars' files."""

import hashlib
import posixpath
import stat
from collections.abc import Iterator, Sequence

from agentenv._host.filetree import stays_inside
from agentenv.machines.base import Machine
from agentenv.machines.guest.copying import Entry, children_of, copy_entries, list_tree
from agentenv.machines.guest.handles import Command, run_unobserved
from agentenv.tasks.containers import MAIN
from agentenv.tasks.grading.artifacts import (
    MAX_CHANGED_BYTES,
    ArtifactError,
    blaming_the_policy,
    is_excluded,
)
from agentenv.tasks.task import Artifact, Hook


def run_hooks(hooks: Sequence[Hook], machine: Machine) -> None:
    """As in Harbor, the verifier runs however they end. This blocks."""
    for hook in hooks:
        if hook.service == MAIN:
            command = Command(hook.command, user=machine.image.settings.user)
        else:
            command = machine.client.state.layout.find(hook.service).command(hook.command)
        user = command.user if hook.user is None else hook.user
        run_unobserved(command._replace(user=user, timeout=hook.timeout), machine.streams)


def _kept(entry: Entry, path: str, artifact: Artifact, depth: int) -> Iterator[tuple[str, Entry]]:
    is_link = stat.S_ISLNK(entry.mode) and stays_inside(entry.target, depth)
    if (entry.is_file or entry.is_folder or is_link) and not is_excluded(artifact, path):
        yield path, entry
        for name, child in children_of(entry).items():
            yield from _kept(child, f"{path}/{name}", artifact, depth + 1)


def copy_from_sidecars(artifacts: Sequence[Artifact], source: Machine, target: Machine) -> str:
    """To the same paths. Returns a digest of what it copied. This blocks."""
    digest = hashlib.sha256()
    source.client.freeze()
    try:
        for artifact in artifacts:
            sidecar = source.client.state.layout.find(artifact.service)
            for container, there, here in sidecar.parts_of(artifact.path):
                with blaming_the_policy(), source.client.inside(container):
                    digest.update(_copy(artifact, source, there, target, here))
    finally:
        source.client.thaw()
    return digest.hexdigest()


def _copy(artifact: Artifact, source: Machine, there: str, target: Machine, here: str) -> bytes:
    top = list_tree(source.client, there)
    entries = [*_kept(top, here, artifact, -1)] if top else []
    if sum(entry.size for _, entry in entries) > MAX_CHANGED_BYTES:
        raise ArtifactError(f"{here} is larger than {MAX_CHANGED_BYTES >> 30} GiB")
    for _, entry in entries:  # The verifier may be any user, and has other accounts.
        entry.mode, entry.uid, entry.gid = (
            entry.mode & ~0o6000 | 0o444 | 0o111 * entry.is_folder,
            0,
            0,
        )
    if entries:
        target.client.make_directories([posixpath.dirname(here)])
        copy_entries(source.client, target.client, (), entries, moved=(here, there))
    return ascii([(path, e.mode, e.size, e.checksum, e.target) for path, e in entries]).encode()
