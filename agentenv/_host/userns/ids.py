"""Maps the guest's user and group ids onto the host's. Its root is never the host's root."""

import dataclasses
import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from agentenv.errors import HostError

ID_COUNT = 65536

# For root, when /etc/subuid grants it none: above what useradd and systemd hand out.
_UNCLAIMED_IDS = 0x70000000

Extent = tuple[int, int, int]  # first id inside, first id outside, how many


@dataclasses.dataclass(frozen=True)
class IdMap:
    """Which of the host's user and group ids stand for a guest's."""

    users: tuple[Extent, ...]
    groups: tuple[Extent, ...]
    needs_helper: bool = False

    @property
    def count(self) -> int:
        return 1 if len(self.users) == 1 else ID_COUNT

    def apply(self, pid: int) -> int:
        """Returns the `count`."""
        if self.count == 1:
            Path(f"/proc/{pid}/setgroups").write_text("deny")
        for kind, extents in (("uid", self.users), ("gid", self.groups)):
            if self.needs_helper:
                numbers = [str(number) for extent in extents for number in extent]
                argv = [f"new{kind}map", str(pid), *numbers]
                done = subprocess.run(argv, capture_output=True, text=True, check=False)
                if done.returncode:
                    raise HostError(f"Could not map ids: {done.stderr.strip()}")
            else:
                lines = "".join("{} {} {}\n".format(*extent) for extent in extents)
                Path(f"/proc/{pid}/{kind}_map").write_text(lines)
        return self.count


def granted_range(table: str, names: set[str]) -> int | None:
    """The start of the first large enough range that /etc/subuid's text grants to a name."""
    for line in table.splitlines():
        with suppress(ValueError):
            name, start, count = line.split(":")
            if name in names and int(count) >= ID_COUNT and int(start) > 0:
                return int(start)
    return None


def _granted(kind: str) -> int | None:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    path = Path(f"/etc/sub{kind}")
    return granted_range(path.read_text(errors="replace"), names) if path.exists() else None


def _we_hold(kind: str, start: int) -> bool:
    """Whether our own user namespace, which may be a container's, has that range."""
    lines = Path(f"/proc/self/{kind}_map").read_text().splitlines()
    extents = (map(int, line.split()) for line in lines)
    return any(first <= start and start + ID_COUNT <= first + count for first, _, count in extents)


def _helpers_work() -> bool:
    # They are set-id programs, which gain nothing under no_new_privs.
    confined = "NoNewPrivs:\t1" in Path("/proc/self/status").read_text()
    return bool(shutil.which("newuidmap") and shutil.which("newgidmap")) and not confined


def choose_id_map() -> IdMap:
    uid, gid = os.geteuid(), os.getegid()
    users, groups = _granted("uid"), _granted("gid")
    if uid == 0:
        users, groups = users or _UNCLAIMED_IDS, groups or _UNCLAIMED_IDS
        if _we_hold("uid", users) and _we_hold("gid", groups):
            # The launcher keeps our own id, which lies past the ids that its machines get.
            return IdMap(
                ((0, users, ID_COUNT), (ID_COUNT, uid, 1)),
                ((0, groups, ID_COUNT), (ID_COUNT, gid, 1)),
            )
        if Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]:
            raise HostError("No ids are free for guests: give root a range in /etc/subuid")
    elif users and groups and _helpers_work():
        return IdMap(
            ((0, uid, 1), (1, users, ID_COUNT - 1)),
            ((0, gid, 1), (1, groups, ID_COUNT - 1)),
            needs_helper=True,
        )
    return IdMap(((0, uid, 1),), ((0, gid, 1),))
