"""A guest's users and groups, as its own files list them."""

import posixpath
import re
from contextlib import suppress
from typing import NamedTuple

from agentenv.errors import GuestFileError
from agentenv.integrations.e2b.errors import ApiError
from agentenv.sandbox import files
from agentenv.sandbox.commands import Access

_MAX_TABLE_BYTES = 1 << 20
_USER = re.compile(
    r"^([^:\n]+):[^:\n]*:([0-9]{1,9}):([0-9]{1,9}):[^:\n]*:(/[^:\n\0]*)", re.MULTILINE
)
_GROUP = re.compile(r"^([^:\n]+):[^:\n]*:([0-9]{1,9}):", re.MULTILINE)


class User(NamedTuple):
    """Whom a call is for. The `name` may be USER:GROUP, and each of those a number."""

    name: str
    uid: int
    gid: int
    home: str

    @property
    def owner(self) -> str:
        return f"{self.uid}:{self.gid}"

    def resolve(self, path: str) -> str:
        """As in E2B, a relative path starts at the home, wherever commands do."""
        if path.startswith("~") and path[1:2] not in ("", "/"):
            raise ApiError(400, f"{path!r:.80} names another user's home, which is not expanded")
        whole = posixpath.join(self.home, "." + path[1:] if path.startswith("~") else path)
        return "/" + posixpath.normpath(whole).lstrip("/")


def parse_users(passwd: str) -> list[User]:
    """Root needs no entry."""
    rows = _USER.findall(passwd)
    listed = [User(name, int(uid), int(gid), home) for name, uid, gid, home in rows]
    return [*listed, User("root", 0, 0, "/root")]


class Accounts:
    """The tables are read again when a name or an id is missing from them."""

    def __init__(self) -> None:
        self._users = parse_users("")
        self._groups = [("root", 0)]

    async def read(self, access: Access) -> None:
        async def text_of(path: str) -> str:
            with suppress(GuestFileError):
                table = await files.read(access, path, _MAX_TABLE_BYTES, "root")
                return table.decode(errors="replace")
            return ""

        users, groups = await text_of("/etc/passwd"), await text_of("/etc/group")
        self._users = parse_users(users)
        self._groups = [*((name, int(gid)) for name, gid in _GROUP.findall(groups)), ("root", 0)]

    def _find(self, wanted: str) -> User | None:
        name, _, group = wanted.partition(":")
        user = next((each for each in self._users if name in (each.name, str(each.uid))), None)
        if not user and _is_id(name):  # As in Docker, a number needs no entry.
            user = User(name, int(name), 0, "/")
        gid = int(group) if _is_id(group) else dict(self._groups).get(group)
        if not user or (group and gid is None):
            return None
        return user._replace(name=wanted, gid=user.gid if gid is None else gid)

    async def find(self, access: Access, wanted: str) -> User:
        if not self._find(wanted):
            await self.read(access)
        if not (user := self._find(wanted)):
            raise ApiError(401, f"invalid username: the sandbox has no user {wanted!r:.80}")
        return user

    async def names(
        self, access: Access, uids: set[int], gids: set[int]
    ) -> tuple[dict[int, str], dict[int, str]]:
        """Of all users and of all groups, with these among them if they have one."""
        if uids - {user.uid for user in self._users} or gids - {gid for _, gid in self._groups}:
            await self.read(access)
        users = {user.uid: user.name for user in reversed(self._users)}
        return users, {gid: name for name, gid in reversed(self._groups)}


def _is_id(word: str) -> bool:
    return bool(re.fullmatch("[0-9]{1,9}", word))
