"""The vector env, with its machines on other hosts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from agentenv.distributed.cluster import ClusterOptions
from agentenv.distributed.executor import RayExecutor
from agentenv.engine.options import EnvOptions
from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.envs.registration import family_of, recordable, spec_of


class DistributedVectorEnv(MachineVectorEnv):
    """A vector env whose machines are spread over a Ray cluster."""

    names: Sequence[str] = ()
    """Of each env's worker, if a `DistributedEnvManager` made it."""

    def __init__(
        self,
        env_id: str,
        num_envs: int,
        quotas: Sequence[Mapping[str, int]],
        options: dict[str, Any],
    ) -> None:
        options = recordable(options)
        own = {name: options.pop(name) for name in ClusterOptions._fields if name in options}
        self._cluster_options, self._quotas = ClusterOptions(**own).checked(), quotas
        self.family = family_of(env_id)
        super().__init__(num_envs, **options)
        self.spec = dataclasses.replace(spec_of(env_id), kwargs=options)

    def _open_executor(self, options: EnvOptions) -> RayExecutor:
        self._remote = RayExecutor(self.num_envs, options, self._cluster_options, self._quotas)
        return self._remote

    @property
    def nodes(self) -> list[str | None]:
        """Ray's id of the node that each env is on, or None while it is on none."""
        return [self._remote.node_of(env_id) for env_id in range(self.num_envs)]


def make_vec(env_id: str, num_envs: int = 1, **options: Any) -> DistributedVectorEnv:
    """Like `agentenv.make_vec`, with `address`, `resources`, `min_nodes` and `node_timeout` too."""
    return DistributedVectorEnv(env_id, num_envs, (), options)
