"""What is known of common servers, so that one can be snapshotted without its processes."""

import itertools
import posixpath
import re
from collections.abc import Mapping, Sequence

from agentenv.images.image import Image
from agentenv.machines.guest.sidecars import Storage
from agentenv.tasks.volumes import node_in

# An image with this folder initialises its data only if there is none, and then runs its server.
_INITIAL_SCRIPTS = "/docker-entrypoint-initdb.d"
_SHELLS = ("sh", "bash", "ash", "dash")

_AS_POSTGRES = "export PGUSER=${POSTGRES_USER:-postgres} PGPASSWORD=$POSTGRES_PASSWORD; "
_DUMP_POSTGRES = r"pg_dumpall -w | grep -avE '^\\(un)?restrict '"  # Those lines are random.

_REDIS = re.compile(r"(?:\S*/)?(redis|valkey|keydb)-server")
_DUMP_REDIS = """
local digests = {}
for db = 0, 15 do
    for _, key in ipairs(redis.pcall('select', db).err and {} or redis.call('keys', '*')) do
        digests[#digests + 1] = redis.sha1hex(db .. key .. redis.call('dump', key))
    end
end
table.sort(digests)
return digests
"""


def storage_of(
    image: Image, entrypoint: Sequence[str], command: Sequence[str], variables: Mapping[str, str]
) -> Storage:
    """This reads the image."""
    words = (*entrypoint, *command)
    if server := next(filter(None, map(_REDIS.fullmatch, words)), None):
        client = _redis_client(server[1], words)
        return Storage(save=(*client, "save"), dump=(*client, "-e", "eval", _DUMP_REDIS, "0"))
    is_as_built = entrypoint and tuple(entrypoint) == tuple(image.settings.entrypoint)
    runs_shell = command and posixpath.basename(command[0]) in _SHELLS
    if runs_shell or not (is_as_built and node_in(image, _INITIAL_SCRIPTS)):
        return Storage()
    storage = Storage(posixpath.basename(entrypoint[-1]), variables.get("PGDATA", ""))
    if not storage.postgres_data:
        return storage
    bash = "bash", "-o", "pipefail", "-c"
    # Without a checkpoint, its sequences would skip ahead.
    return storage._replace(
        save=(*bash, f"{_AS_POSTGRES}psql -w -d template1 -c CHECKPOINT"),
        dump=(*bash, _AS_POSTGRES + _DUMP_POSTGRES),
    )


def _redis_client(flavour: str, words: Sequence[str]) -> tuple[str, ...]:
    given, options = dict(itertools.pairwise(words)), {"--port": "-p", "--requirepass": "-a"}
    flags = (word for key in options if key in given for word in (options[key], given[key]))
    return f"{flavour}-cli", *flags
