"""All that is known of one env, but for its state and its step count, which the core keeps."""

import math
from typing import NamedTuple

from agentenv.engine.episode_ids import EpisodeIds
from agentenv.engine.request import EpisodeRequest, Start
from agentenv.engine.seeds import Seeds
from agentenv.machines.provisioning.launch_spec import Group
from agentenv.machines.provisioning.spares import Spares
from agentenv.tasks.episode import Episode


class Position(NamedTuple):
    """Which episode an env plays, and what decides its later ones."""

    request: EpisodeRequest
    episode_id: str
    seeds: Seeds
    episode_count: int
    ids: EpisodeIds


class EnvSlot:
    """With a `group_size`, it is a member of a group for good, and shares its members' seeds."""

    def __init__(self, env_id: int, env_count: int, group_size: int | None, seeds: Seeds) -> None:
        self.seeds = seeds
        self.episode_count = 0
        self.request = EpisodeRequest(0)
        self.episode_id = ""
        self.ids = EpisodeIds.random()
        self.prefetches = True
        self.prefetched_at = math.inf
        self._explicit_in_a_row = 0
        self._env_id, self._env_count, self._group_size = env_id, env_count, group_size

        # On this host. Whatever is started is first stored here, so an interrupt cannot lose it.
        self.episode: Episode | None = None
        self.spares: Spares[Episode] = Spares()
        self.clone: Episode | None = None  # a fork on its way, which may yet fail

    def advance(self, start: Start) -> EpisodeRequest:
        """Move on to the next episode. A given seed is that episode's, and decides later ones."""
        # One explicit seed is how a run starts. An explicit task is a sign of more to come.
        weight = 2 if start.task else int(start.seed is not None)
        self._explicit_in_a_row = self._explicit_in_a_row + weight if weight else 0
        seed = self.seeds.upcoming if start.seed is None else start.seed
        self.request, self.prefetches = EpisodeRequest(seed, start.task, self._group()), True
        self.seeds, self.episode_count = self.seeds.after(start.seed), self.episode_count + 1
        return self.request

    def new_id(self, seed: int) -> str:
        ids, self.ids = self.ids, EpisodeIds(self.ids.key, self.ids.used + 1)
        return ids.upcoming(seed)

    def upcoming(self) -> EpisodeRequest | None:
        """The next episode, unless the trainer keeps choosing, so that it cannot be predicted."""
        if self._explicit_in_a_row > 1:
            return None
        return EpisodeRequest(self.seeds.upcoming, None, self._group())

    def _group(self) -> Group | None:
        if not (size := self._group_size):
            return None
        index, member = divmod(self._env_id, size)
        stride = self._env_count // size
        return Group(index, self.episode_count * stride + index, member, size, stride)
