"""Copies a task's artifacts from the policy's machine to the one that grades them."""

import dataclasses
import errno
import fnmatch
import functools
import hashlib
import os
import posixpath
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agentenv._core.results import StepFailedError
from agentenv._host.filetree import stays_inside
from agentenv._host.storage import is_cache_disk_full
from agentenv.errors import GuestFileError, HostError, MachineError, TaskError
from agentenv.images.cache import store
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.image import Image
from agentenv.machines.base import Machine
from agentenv.machines.guest.comparing import changed_names, compare, unread_folder
from agentenv.machines.guest.copying import (
    Entry,
    ListingError,
    children_of,
    copy_entries,
    list_tree,
    list_trees,
    read_clock,
)
from agentenv.tasks.containers import MAIN
from agentenv.tasks.grading import package_json, patches
from agentenv.tasks.grading.builds import Build
from agentenv.tasks.grading.harness import Harness, Role, Versions, upward
from agentenv.tasks.task import Artifact, Task, conventions_of

MAX_CHANGED_BYTES = 1 << 30
MAX_NEW_FILES = 250_000  # in each artifact

_MAX_PACKAGE_FILES = 256
_BYTECODE = "__pycache__"
_MILLISECOND = 10**6  # Java's tools compare no finer.


class ArtifactError(TaskError):
    """The policy has left artifacts that cannot be copied."""


class Copied(NamedTuple):
    """What became of the policy's changes."""

    withheld: list[str]
    digest: str  # of those that were taken
    patch: str = ""  # of a repository's


def copy_artifacts(
    task: Task, source: Machine, target: Machine, released: Collection[str] = ()
) -> Copied:
    """Paths that are `released` are copied after all, unless they are protected, special files,
    symlinks that lead out, or the output of a build that the verifier runs itself."""
    harness = Harness(task, target.client.state.profile.directory)
    changes = _Changes(task, harness, source, target, released)
    source.client.freeze()
    try:
        changes.find()
        patch = changes.as_in_git() if conventions_of(task).repository else ""
        digest = changes.digest()
        changes.apply()
    finally:
        source.client.thaw()  # If the machine itself has failed, this raises instead.
    return Copied(sorted(changes.withheld), digest, patch)


def is_excluded(artifact: Artifact, path: str) -> bool:
    """As tar matches its patterns: against any run of whole names below the artifact."""
    if not path.startswith(f"{artifact.path}/"):
        return False
    names = [".", *path.removeprefix(f"{artifact.path}/").split("/")]
    tails = ["/".join(names[at:]) for at in range(len(names))]
    patterns = (each.rstrip("/") for each in artifact.excluded)
    return any(fnmatch.fnmatchcase(tail, pattern) for pattern in patterns for tail in tails)


@functools.lru_cache(1024)
def _newest_in_image(image: Image, top: str) -> int:
    """In ns. An image may have been built by a clock that was ahead."""
    with leasing() as lease:
        tree = None if image.disk else files_of(store.hold(image, lease)).get(top)
        return max(node.mtime + 1 for _, node in tree.walk(top)) * 10**9 if tree else 0


@contextmanager
def blaming_the_policy() -> Iterator[None]:
    try:
        yield
    except (ListingError, StepFailedError) as error:
        if str(error).endswith(os.strerror(errno.EIO)):
            raise
        raise ArtifactError(f"The artifacts cannot be read: {error}") from None
    except GuestFileError as error:
        if error.errno == errno.EIO:
            raise MachineError(f"could not {error.strerror}") from None
        if error.errno in (errno.ENOSPC, errno.EDQUOT) and is_cache_disk_full():
            raise HostError("The host's disk is too full to copy the artifacts") from None
        raise ArtifactError(f"The artifacts cannot be copied: could not {error.strerror}") from None


class _Changes:
    """What turns the clean machine's artifacts into the policy's, but for what is withheld."""

    def __init__(
        self,
        task: Task,
        harness: Harness,
        source: Machine,
        target: Machine,
        released: Collection[str],
    ) -> None:
        self._task, self._harness, self._image = task, harness, target.image
        self._source, self._target = source.client, target.client
        self._has_same_image = source.image == target.image and not task.verify_image
        self._build = Build(task, harness, target.client)
        self._released = frozenset(released)
        self._excluding = [each for each in conventions_of(task).artifacts if each.service == MAIN]
        self._wanted = {each for path in (*released, *task.artifacts) for each in upward(path)}
        self._additions: list[tuple[str, Entry]] = []
        self._removals: list[str] = []
        self._removed_work: list[str] = []
        self._package_files = 0
        self._edits: list[Versions] = []  # files, whether taken or not, that no tool has made
        self._newest_ns = 0  # of the clean machine's files that were read
        self.withheld: list[str] = []

    def find(self) -> None:
        source, target, originals = self._source, self._target, self._harness.originals
        unread = {
            top: unread_folder(target, top)
            for top in self._harness.artifacts
            if self._has_same_image and changed_names(top, source, target) is not None
        }
        originals |= {
            top: unread.get(top) or list_tree(target, top) for top in self._harness.artifacts
        }
        for top, old in originals.items():
            limits = MAX_NEW_FILES, self._is_skipped
            with blaming_the_policy():
                new = (
                    compare(source, target, top, unread[top], *limits, self._is_dropped)
                    if top in unread
                    else list_trees(source, [top], originals, *limits).get(top)
                )
            self._add_artifact(top, new, old)

    def _add_artifact(self, top: str, new: Entry | None, old: Entry | None) -> None:
        if self._task.verify_image and not (new and (new.is_file or new.is_folder)):
            return  # That image need not be like the policy's, which may never have had it.
        if new and new.is_folder:
            new.mode |= 0o777  # The verifier may be any user.
        folder = Versions(posixpath.dirname(top), None, None)
        self._visit(Versions(top, new, old), folder, Role.WORK, depth=-1)

    def _is_excluded(self, path: str) -> bool:
        return any(is_excluded(artifact, path) for artifact in self._excluding)

    def _is_skipped(self, path: str) -> bool:
        """Whether nothing in a new folder, such as node_modules, can be taken."""
        if self._is_excluded(path):
            return True
        if path in self._wanted or not self._released.isdisjoint(upward(path)):
            return False
        return self._harness.is_bulk(path)

    def _is_dropped(self, path: str) -> bool:
        """Whether no change there is taken or mentioned, as in .git/objects."""
        return self._is_skipped(path) and self._harness.is_cache(path)

    def _role_of(self, here: Versions, folder: Versions, inherited: Role) -> Role:
        role = self._harness.role_of(here, folder, inherited)
        if role is Role.WORK and not (here.old and here.old.is_folder):
            role = self._build.role_of(here)
        is_rebuilt = role is Role.OUTPUT and self._build.is_certain
        is_released = here.path in self._released and role is not Role.PROTECTED and not is_rebuilt
        return Role.GRANTED if is_released else role

    def _visit(self, here: Versions, folder: Versions, inherited: Role, depth: int) -> bool:
        """Returns whether something of the clean machine's stays, so that its folder must."""
        path, new, old = here
        self._newest_ns = max(self._newest_ns, old.mtime_ns if old else 0)
        if new and old and not new.is_folder and self._is_same(new, old):
            return True
        if self._is_excluded(path):
            return bool(old)
        role, listed = self._role_of(here, folder, inherited), len(self.withheld)
        added = len(self._additions)
        is_refused = bool(new and not self._is_harmless(path, new, depth))
        here = Versions(path, new := None if is_refused else new, old)

        if not here.is_folder:
            is_done = self._change_file(here, role, inherited)
            stays = bool(old) and not is_done
        elif new and old and new.is_folder and old.is_folder:
            if not self._harness.is_kept_apart and role.is_taken:
                self._additions.append((path, new))
            stays = True
            self._visit_children(here, role, depth)
            # A build's folder counts as one path, since the names in it vary.
            has_changed = role is Role.OUTPUT and len(self.withheld) > listed
            is_done = not has_changed or len(self._additions) > added
        else:
            is_done, stays = self._replace(here, role, depth)

        if (is_refused or not is_done) and role is not Role.CACHE:
            if not role.is_taken:
                del self.withheld[listed:]
            self.withheld.append(path)
        return stays and role not in (Role.CACHE, Role.OUTPUT)

    def _visit_children(self, here: Versions, role: Role, depth: int) -> bool:
        names = here.new.differing if here.new else None
        if names is None:
            names = {*children_of(here.new), *children_of(here.old)}
        stays = False
        for child in map(here.child, sorted(names)):
            stays |= self._visit(child, here, role, depth + 1) if child.new or child.old else False
        return stays

    def _replace(self, here: Versions, role: Role, depth: int) -> tuple[bool, bool]:
        """For a folder that comes or goes. Returns whether any of that is done, and what stays."""
        path, new, old = here
        if new and new.is_folder:
            if old and not role.is_taken:
                return False, True
            self._additions.append((path, new))
            count = len(self._additions)
            self._visit_children(here, role, depth)
            if not (is_done := role.is_taken or len(self._additions) > count):
                self._additions.pop()
            return is_done, False
        count = len(self._removals)
        if self._visit_children(here, role, depth) or not role.is_taken:
            return not new and (role.is_taken or len(self._removals) > count), True
        self._removals[count:] = [path]
        self._additions += [(path, new)] if new else []
        return True, False

    def _change_file(self, here: Versions, role: Role, inherited: Role) -> bool:
        """Returns whether all of the change is taken."""
        path, new, old = here
        if not role.is_bulk and (new or old):
            self._edits.append(here)
        if role is Role.WORK and here.name == "package.json":
            return self._merge_package(here)
        if role is Role.OUTPUT and inherited is not Role.OUTPUT and self._build.is_certain:
            self._removals.append(path)  # The policy's was built again, so the verifier's is too.
            return not new
        if role.is_taken and new:
            self._additions.append((path, new))
        elif role.is_taken and old:
            self._removals.append(path)
            self._removed_work.append(path)
        return role.is_taken

    def _merge_package(self, here: Versions) -> bool:
        path, new, old = here
        self._package_files += 1
        is_odd = any(e and (not e.is_file or e.size > package_json.MAX_BYTES) for e in (new, old))
        if not new or is_odd or self._package_files > _MAX_PACKAGE_FILES:
            return False
        original = self._target.read_file(path, old.size) if old else None
        with blaming_the_policy():
            submitted = self._source.read_file(path, new.size)
        if (text := package_json.merged(submitted, original)) is not None:
            entry = dataclasses.replace(new, size=len(text), replacement=text)
            self._additions.append((path, entry))
        return text is submitted

    def _is_same(self, new: Entry, old: Entry) -> bool:
        has_same_owner = self._task.verify_image or (new.uid, new.gid) == (old.uid, old.gid)
        ours, theirs = ((e.mode, e.size, e.target, e.checksum) for e in (old, new))
        return bool(has_same_owner) and ours == theirs

    def _is_harmless(self, path: str, new: Entry, depth: int) -> bool:
        """A symlink could lead out to the verifier's files, or give a protected path to others."""
        if not stat.S_ISLNK(new.mode):
            return new.is_file or new.is_folder
        is_allowed = path in self._released or not self._harness.protects_paths
        return is_allowed and stays_inside(new.target, depth)

    def as_in_git(self) -> str:
        """Drop the changes that git ignores, and return the others as a patch."""
        top, edits = self._harness.workdir, self._edits
        paths = [*(each.path for each in edits), *(f"{path}/" for path in self.withheld)]
        with blaming_the_policy():
            ignored = patches.ignored(self._target, top, paths)
            kept = [each for each in edits if each.path not in ignored]
            patch = patches.diff(self._source, self._target, top, kept)
        self._additions = [each for each in self._additions if each[0] not in ignored]
        self._removals = [path for path in self._removals if path not in ignored]
        self.withheld = [path for path in self.withheld if not ignored & {path, f"{path}/"}]
        return patch

    def digest(self) -> str:
        """Equal for changes that leave the same files."""
        added = (
            (path, e.mode, e.uid, e.gid, e.size, e.checksum, e.target, e.replacement)
            for path, e in self._additions
        )
        return hashlib.sha256(ascii((self._removals, *added)).encode()).hexdigest()

    def _stale_bytecode(self, changed: Iterable[str]) -> Iterator[str]:
        """Python would miss an edit that kept the file's size and second."""
        for path in changed if self._harness.is_kept_apart else ():
            folder, name = posixpath.split(path)
            if name.endswith(".py"):
                cached = children_of(self._harness.original(cache := f"{folder}/{_BYTECODE}"))
                yield from (f"{cache}/{each}" for each in cached if each.startswith(name[:-2]))

    def apply(self) -> None:
        entries = {entry for _, entry in self._additions}
        if sum(entry.size for entry in entries) > MAX_CHANGED_BYTES:
            raise ArtifactError(
                f"The artifacts' changed files are larger than {MAX_CHANGED_BYTES >> 30} GiB"
            )
        if not entries and not self._removals:
            return
        self._build.date_back(changed := [*self._removals, *(path for path, _ in self._additions)])
        # Builds compare times, so the changes keep their order, after all that is there.
        start = min(self._newest_time(), (1 << 63) - 10**9) + _MILLISECOND
        order = {time: rank for rank, time in enumerate(sorted({e.mtime_ns for e in entries}))}
        for entry in entries:
            entry.mtime_ns = start + order[entry.mtime_ns]
            entry.mode &= ~0o6000
            if self._task.verify_image:  # Its accounts are others.
                entry.uid = entry.gid = 0
        stale = self._build.made_from(self._removed_work)
        removals = [*self._stale_bytecode(changed), *self._removals]
        removals += sorted(filter(self._harness.is_copied, stale))
        tops = [path for path, _ in self._additions if path in self._harness.artifacts]
        self._target.make_directories(map(posixpath.dirname, tops))
        with blaming_the_policy():
            copy_entries(self._source, self._target, removals, self._additions)

    def _newest_time(self) -> int:
        """In ns, of the clean machine's clock and artifacts."""
        tops = self._harness.artifacts if self._build.is_possible else ()
        unread = (_newest_in_image(self._image, top) for top in tops)
        return max(read_clock(self._target), self._newest_ns, *unread)
