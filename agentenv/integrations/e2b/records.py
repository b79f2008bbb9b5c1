"""What the server stores. Each is also its JSON on disk, so a field keeps its name and meaning."""

from typing import Literal

from pydantic import BaseModel

DEFAULT_TIMEOUT = 300


class ProcessRecord(BaseModel, frozen=True):
    """A process that a client started, or that a template's start command did."""

    handle: int
    pid: int
    config: str  # the request's JSON, which listings give back
    tag: str = ""
    has_terminal: bool = False


class ContextRecord(BaseModel, frozen=True):
    """A context of the code interpreter. Its handle is 0 while it has no process."""

    id: str
    cwd: str
    handle: int = 0


class Running(BaseModel, frozen=True):
    """What ran in a machine when its snapshot was taken."""

    is_kept: bool = False  # Otherwise the snapshot stands for its files alone.
    processes: tuple[ProcessRecord, ...] = ()
    contexts: tuple[ContextRecord, ...] = ()


class Saved(BaseModel, frozen=True):
    """A snapshot in the store."""

    folder: str
    image: str  # the id of the layers that it needs
    running: Running


class Setup(BaseModel, frozen=True):
    """How a sandbox starts. Its image gives the default user, folder and variables."""

    image: str
    vcpus: int | None = None
    mem_size_mib: int | None = None
    variables: tuple[tuple[str, str], ...] = ()
    start_command: str = ""
    ready_command: str = ""
    saved: Saved | None = None


class Build(BaseModel):
    """One version of a template. It has a `setup` once it is ready."""

    id: str
    created_at: float
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    tags: list[str] = []  # that it takes once it is ready
    vcpus: int | None = None
    mem_size_mib: int | None = None
    setup: Setup | None = None
    logs: list[tuple[float, str]] = []
    error: str = ""
    step: str = ""  # the last that began, as clients name it


class Template(BaseModel):
    """A name for builds, or for a sandbox's snapshots."""

    id: str
    name: str
    created_at: float
    sandbox_id: str = ""  # that its last snapshot is of
    tags: dict[str, str] = {}  # each one's build
    builds: dict[str, Build] = {}


class Network(BaseModel, frozen=True):
    """What a client takes away from the hosts that the operator has opened."""

    has_internet: bool = True
    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()


class SandboxRecord(BaseModel):
    """A sandbox, whether it runs or not. It is stored while it is paused."""

    id: str
    token: str
    traffic_token: str
    template_id: str
    template_name: str
    setup: Setup
    metadata: dict[str, str] = {}
    network: Network = Network()
    has_public_ports: bool = True
    timeout: float = DEFAULT_TIMEOUT  # that it was created with
    pauses_at_timeout: bool = False
    pause_keeps_processes: bool = True
    resumes_on_traffic: bool = False
    started_at: float = 0
    end_at: float = 0
    disk_mib: int = 0
