"""Finds where a folder differs between two machines of one image.

Only their overlays' upper layers can differ, so the cost follows the changes, and not the folder.
"""

import collections
import functools
import stat
from collections.abc import Callable

from agentenv.errors import GuestFileError
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.copying import Entry, list_trees

_UNREAD_FILE = Entry(stat.S_IFREG)


class _Unread(collections.UserDict[str, Entry]):
    """A folder's entries, listed at their first use. They tell only which ones are folders."""

    def __init__(self, guest: GuestClient, path: str) -> None:
        self._guest, self._path = guest, path

    @functools.cached_property
    def data(self) -> dict[str, Entry]:  # type: ignore[override]
        return {
            name: unread_folder(self._guest, f"{self._path}/{name}") if is_folder else _UNREAD_FILE
            for name, is_folder in self._guest.names_in(self._path)
        }


def unread_folder(guest: GuestClient, path: str) -> Entry:
    return Entry(stat.S_IFDIR, children=_Unread(guest, path))


def changed_names(folder: str, *guests: GuestClient) -> dict[str, bool] | None:
    """For each, whether it is a folder that is changed only within. None if any name may be."""
    names: dict[str, bool] = {}
    try:
        for guest in guests:
            for name, is_merged in guest.names_in(folder, only_changed=True):
                names[name] = is_merged and names.get(name, True)
    except GuestFileError:  # It was replaced, or is no part of the overlay, or a VM's agent is old.
        return None
    return names


def compare(
    source: GuestClient,
    target: GuestClient,
    top: str,
    old: Entry,
    max_new: int,
    is_skipped: Callable[[str], bool],
    is_ignored: Callable[[str], bool],
) -> Entry:
    """The source's folder. `old` is the target's, still unread, and `changed_names` must know it.

    What may differ is read in both, with checksums. The trees share all other entries. A new path
    that `is_skipped` is not read, and counts as an empty folder. One that `is_ignored` counts as
    unchanged.
    """
    places: dict[str, tuple[Entry, Entry, str]] = {}  # each path's two folders, and its name

    def merge(path: str, old: Entry, names: dict[str, bool]) -> Entry:
        names = {name: each for name, each in names.items() if not is_ignored(f"{path}/{name}")}
        new = Entry(old.mode, children=dict(old.entries), differing=names.keys())
        for name, is_merged in names.items():
            inner, known = f"{path}/{name}", old.entries.get(name)
            may_merge = is_merged and known and known.is_folder
            if may_merge and (within := changed_names(inner, source, target)) is not None:
                new.entries[name] = merge(inner, old.entries[name], within)
            elif not known and is_skipped(inner):
                new.entries[name] = Entry(stat.S_IFDIR, children={})
            else:
                places[inner] = new, old, name
        return new

    new = merge(top, old, changed_names(top, source, target) or {})
    olds = list_trees(target, [path for path, (_, o, name) in places.items() if name in o.entries])
    news = list_trees(source, places, olds, max_new, is_skipped)
    for path, (new_folder, old_folder, name) in places.items():
        for folder, found in ((new_folder, news), (old_folder, olds)):
            if path in found:
                folder.entries[name] = found[path]
            else:
                folder.entries.pop(name, None)
    return new
