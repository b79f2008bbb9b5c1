"""Makes and removes files of the host that belong to guests' ids."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

from agentenv._core import lib
from agentenv._host import records
from agentenv._host.filetree import Node
from agentenv._host.userns.helper import Helper
from agentenv._host.userns.ids import IdMap, choose_id_map
from agentenv.errors import AgentEnvError

_TIMEOUT = 600


def unpack(
    entries: Iterable[tuple[str, Node]], target: Path, ids: IdMap, on_bytes: Callable[[int], object]
) -> None:
    """Into a new folder, out of which no path or symlink leads."""
    target.mkdir()
    target.chmod(0o755)
    with closing(Helper(["unpack"], target, ids)) as helper:
        for payload in records.encode(entries):
            reply = helper.channel.request(lib.WIRE_UNPACK, payload, timeout=_TIMEOUT)
            if reply.failed:
                raise OSError(reply.status, f"could not {reply.text}")
            on_bytes(len(payload))


def remove_guest_files(path: Path, ids: IdMap | None = None) -> None:
    """As far as it can be done. What stays is swept with its parent, or at a later start."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if not os.path.lexists(path):
        return
    with (
        suppress(OSError, AgentEnvError),
        closing(Helper(["unpack"], path.parent, ids or choose_id_map())) as helper,
    ):
        removal = records.record(lib.WIRE_RECORD_REMOVE, f"/{path.name}", Node.directory())
        helper.channel.request(lib.WIRE_UNPACK, removal, timeout=_TIMEOUT)
