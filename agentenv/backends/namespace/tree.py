"""Files on the host that belong to guests' ids: the unpacked images that machines start from."""

import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from agentenv._core import lib
from agentenv._filetree import Node
from agentenv._mounts import mount_of
from agentenv._storage import OwnedDirectory, build_once, fingerprint
from agentenv.backends import records
from agentenv.backends.namespace.helper import Helper
from agentenv.backends.namespace.ids import IdMap
from agentenv.errors import AgentEnvError, HostError
from agentenv.images.archives import read_tar
from agentenv.images.image import Image
from agentenv.images.progress import byte_bar

_TIMEOUT = 600


@contextmanager
def unpacked(image: Image, ids: IdMap) -> Iterator[Path]:
    """The files' owners on the host depend on the mapping, so each mapping has its own tree.

    A network file system takes no ids but our own. So with the cache on one, a tree with more
    lies in the temporary folder, for as long as it is used.
    """
    target = image.derived(f"tree-{fingerprint(ids.users, ids.groups)}")
    remove = functools.partial(remove_guest_files, ids=ids)
    if ids.count == 1 or not mount_of(target.parent).may_be_shared:
        yield build_once(target, lambda draft: _unpack_for_good(image.source, draft, ids), remove)
        return
    with OwnedDirectory(Path(tempfile.gettempdir()), remove) as local:
        _unpack(image.source, local.path / target.name, ids)
        yield local.path / target.name


def _unpack_for_good(source: Path, target: Path, ids: IdMap) -> None:
    _unpack(source, target, ids)
    os.sync()


def _unpack(source: Path, target: Path, ids: IdMap) -> None:
    target.mkdir()
    target.chmod(0o755)
    entries = (entry for entry in read_tar(source).root.walk() if entry[0] != "/")
    with (
        closing(Helper(["unpack"], target, ids)) as helper,
        byte_bar("Unpacking the image", source.stat().st_size) as bar,
    ):
        for payload in records.encode(entries):
            reply = helper.channel.request(lib.WIRE_UNPACK, payload, timeout=_TIMEOUT)
            if reply.flags & lib.WIRE_FAILED:
                raise HostError(f"Could not {reply.text}, in {target.parents[1]}")
            bar.update(len(payload))


def remove_guest_files(path: Path, ids: IdMap) -> None:
    """As far as it can be done. What stays is swept with its parent, or at a later start."""
    with suppress(OSError, AgentEnvError), closing(Helper(["unpack"], path.parent, ids)) as helper:
        removal = records.record(lib.WIRE_RECORD_REMOVE, f"/{path.name}", Node.directory())
        helper.channel.request(lib.WIRE_UNPACK, removal, timeout=_TIMEOUT)
    with suppress(RecursionError):  # Root can also remove what another mapping left.
        shutil.rmtree(path, ignore_errors=True)
