"""The part of a namespace machine that outlasts an episode: a process, its cgroup and its disk."""

from collections.abc import Sequence
from contextlib import ExitStack

from agentenv._core.channel import Channel
from agentenv._core.jobs import NamespaceLaunch
from agentenv._core.process import Process
from agentenv._host.storage import OwnedDirectory
from agentenv.machines.guest.profile import Profile
from agentenv.machines.namespace.cgroups import Cgroup, Cgroups, MemoryEvents
from agentenv.machines.namespace.disks import Disks

# With one of these, bash may load files from anywhere, so no one can tell if a zygote is stale.
_LOADER_VARIABLES = ("LD_", "LOCPATH", "GCONV_PATH")


class Supervisor:
    """Forks a guest agent for each episode. Its process starts with the first."""

    def __init__(self, launcher: int, cgroups: Cgroups, disks: Disks | None, cpus: list[int]):
        self.process, self.channel = Process(), Channel()
        self.has_disk = bool(disks)
        self.has_layer = False  # whose memory counts against its cgroup for as long as it lasts
        self._launcher, self._cgroups, self._disks, self._cpus = launcher, cgroups, disks, cpus
        self._zygote_profile: Profile | None = None
        self._last_profile: Profile | None = None
        self._wants_zygote = False
        with ExitStack() as undo:
            self._disk = disks.take() if disks else 0
            if disks:
                undo.callback(disks.give_back, self._disk)
            self._cgroup = cgroups.take()
            self._resources = undo.pop_all()

    def note_shell(self, profile: Profile) -> None:
        """Of an episode that is over. A zygote is replaced only for one that came twice running."""
        if profile.user or any(name.startswith(_LOADER_VARIABLES) for name, _ in profile.variables):
            return
        profile = profile._replace(directory="/")
        if profile != self._zygote_profile and self._last_profile in (None, profile):
            self._zygote_profile, self._wants_zygote = profile, True
        self._last_profile = profile

    def launch(self, flags: int, framebuffer: int, layers: Sequence[int]) -> NamespaceLaunch:
        """The launch of its next episode."""
        profile, self._wants_zygote = self._wants_zygote and self._zygote_profile, False
        launch = NamespaceLaunch(
            self.channel.fd, flags, framebuffer, layers, profile.encode() if profile else b""
        )
        if self.channel.fd < 0:
            folders = self._cgroups.folders_of(self._cgroup)
            launch.fork_from(self._launcher, self._disk, self._cgroups.unified, folders, self._cpus)
        return launch

    @property
    def cgroup(self) -> Cgroup | None:
        return Cgroup(self._cgroups, self._cgroup) if self._cgroup else None

    def memory_events(self) -> MemoryEvents:
        return self._cgroups.memory_events(self._cgroup)

    def begin_memory_events(self) -> MemoryEvents:
        return self._cgroups.begin_memory_events(self._cgroup)

    def process_count(self) -> int:
        return self._cgroups.process_count(self._cgroup)

    def hand_over_disk(self) -> OwnedDirectory | None:
        """For the layer that its changes have become."""
        return self._disks.hand_over(self._disk) if self._disks else None

    def close(self) -> None:
        self.process.close()
        self.channel.close()
        if self._cgroup:
            (self._cgroups.remove if self.has_layer else self._cgroups.give_back)(self._cgroup)
        self._cgroup = ""
        self._resources.close()
