from collections.abc import Callable, Sequence
from typing import Any

from agentenv._core.channel import Request

class Priority:
    is_urgent: bool
    def __init__(self, is_urgent: bool) -> None: ...

class Launch: ...

class NamespaceLaunch(Launch):
    def __init__(
        self,
        supervisor: int,
        flags: int,
        framebuffer: int,
        layers: Sequence[int],
        zygote_profile: bytes,
    ) -> None: ...
    def fork_from(
        self,
        launcher: int,
        disk: int,
        has_cgroup2: bool,
        cgroups: Sequence[bytes],
        cpus: Sequence[int],
    ) -> None: ...

class LayerLaunch(Launch):
    def __init__(self, launcher: int, scratch: int) -> None: ...

def peek(path: bytes) -> bytes: ...
def end_episode(supervisor: int, channel: int) -> bool: ...

class FirecrackerRestore(Launch):
    def __init__(
        self, *, pidfd: int, api: bytes, vsock: bytes, load_request: bytes, jail: bytes, renew: bool
    ) -> None: ...

class GuestJob:
    error: int
    message: str
    has_launched: bool
    launch_seconds: float
    machine: tuple[int, int, int]
    supervisor: int
    streams: int

    def __init__(
        self,
        requests: list[Request],
        channel: int,
        launch: Launch | None,
        priority: Priority,
        grace_ms: int,
    ) -> None: ...
    @staticmethod
    def ending(pidfd: int, channel: int, timeout_ms: int) -> GuestJob: ...
    def replies(self) -> list[tuple[int, int, int, bytes]]: ...

class Runner:
    def __init__(self, max_launches: int) -> None: ...
    def close(self) -> None: ...
    @property
    def descriptors(self) -> tuple[int, int]: ...
    def post(self, callback: Callable[..., object], *arguments: Any) -> bool: ...
    def post_within(
        self, seconds: float, callback: Callable[..., object], *arguments: Any
    ) -> bool: ...
    def submit(self, guest_job: GuestJob, on_done: Callable[[], object]) -> None: ...
    def cancel(self, guest_job: GuestJob) -> None: ...
    def promote(self, priority: Priority) -> None: ...
    def take(self) -> list[tuple[Callable[..., object], tuple[Any, ...]]]: ...
