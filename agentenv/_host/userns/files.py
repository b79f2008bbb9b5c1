"""Removes files of the host that belong to guests' ids."""

import os
import shutil
from contextlib import closing, suppress
from pathlib import Path

from agentenv._core.helper import Helper
from agentenv._host.userns.ids import IdMap, choose_id_map
from agentenv.errors import AgentEnvError


def remove_guest_files(path: Path, ids: IdMap | None = None) -> None:
    """As far as it can be done. What stays is swept with its parent, or at a later start."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if not os.path.lexists(path):
        return
    with suppress(OSError, AgentEnvError), closing(Helper(["unpack"], path.parent)) as helper:
        helper.map_ids((ids or choose_id_map()).apply)
        helper.remove(os.fsencode(f"/{path.name}"))
