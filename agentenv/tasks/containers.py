"""A task's containers, in Docker's terms. The policy's is `MAIN`, and the rest are sidecars."""

import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from agentenv._host.frozen import Frozen

MAIN = "main"
MAX_SIDECARS = 16

Condition: TypeAlias = Literal["started", "healthy", "completed"]


class Volume(NamedTuple):
    """Containers with the same `source` share it. A path is of the task's own files."""

    source: str | Path | bytes  # a volume's name, or what a bind mount or a config holds
    target: str
    is_read_only: bool = False
    is_copy: bool = False  # The files are the container's own, and no mount.


class Endpoint(NamedTuple):
    """A container's place on one network."""

    aliases: tuple[str, ...] = ()
    address: str = ""  # IPv4. Empty leaves it to us.
    is_internal: bool = False  # That network has no way out.


class Container(NamedTuple):
    """None leaves a setting to the image."""

    image: str = ""
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    env: Mapping[str, str] = Frozen()
    user: str | None = None
    workdir: str | None = None
    hostname: str = ""
    has_init: bool = False

    depends_on: Mapping[str, Condition] = Frozen()
    health: tuple[str, ...] | None = None  # a command's words. With none, there is no check.
    probe_timeout: float = 30  # for one run of that
    timeout: float = 60  # to get healthy, or to complete
    restart: Literal["no", "on-failure", "always"] = "no"
    max_restarts: int = 0  # 0 is no limit
    stop_signal: int = signal.SIGTERM.value
    stop_timeout: float = 10

    volumes: tuple[Volume, ...] = ()
    tmpfs: tuple[str, ...] = ()  # each PATH or PATH:OPTIONS
    is_read_only: bool = False
    shm_mib: int = 64

    networks: Mapping[str, Endpoint] = Frozen({"default": Endpoint()})
    network_of: str = ""  # a container whose network it shares, in place of `networks`
    extra_hosts: Mapping[str, str] = Frozen()  # names, and their IPv4 addresses

    mem_size_mib: int | None = None
    cpus: float | None = None
    dropped_capabilities: int = 0  # a mask, by Linux's numbers
    no_new_privileges: bool = False
    sysctls: Mapping[str, str] = Frozen()  # of its network and IPC namespaces
