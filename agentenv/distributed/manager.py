"""Named workers, each with its own limits, shared out among the ranks of a job."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from agentenv._host import config
from agentenv.distributed.env import DistributedVectorEnv
from agentenv.engine.vector.env import MAX_ENVS
from agentenv.errors import ArgumentError, ArgumentTypeError


class DistributedEnvManager:
    """Makes vector envs on Ray for a job of `world_size` ranks."""

    def __init__(self, world_size: int = 1) -> None:
        self.world_size = config.whole_number("world_size", world_size, 1, MAX_ENVS)

    def create_environments(
        self,
        configs: Iterable[Mapping[str, Any]],
        *,
        rank: int | None = None,
        env: str = "Terminal-v0",
        **options: Any,
    ) -> DistributedVectorEnv:
        """One vector env, with a row for each config. A `rank` takes every `world_size`th.

        A config has an `env_id`, which names its worker, and may have limits in a `vm_config`.
        The `options` are those of `make_vec`, for all rows.
        """
        if isinstance(configs, str | Mapping) or not isinstance(configs, Iterable):
            raise ArgumentTypeError(f"configs must be a list of dicts, not {configs!r:.80}")
        workers = [_read(each) for each in configs]
        for name, count in collections.Counter(name for name, _ in workers).items():
            if count > 1:
                raise ArgumentError(f"{count} configs have the env_id {name!r}")
        if rank is not None:
            first = config.whole_number("rank", rank, 0, self.world_size - 1)
            workers = workers[first :: self.world_size]
        if not workers:
            raise ArgumentError(
                "configs is empty" if rank is None else f"No config is left for rank {rank}"
            )
        envs = DistributedVectorEnv(env, len(workers), [quotas for _, quotas in workers], options)
        envs.names = [name for name, _ in workers]
        return envs


def _read(worker: Any) -> tuple[str, dict[str, int]]:
    table = config.table("a config", worker, ["env_id", "vm_config"])
    name = config.text("each config's env_id", table.get("env_id"))
    given = config.gather_options({"vm_config": table.get("vm_config")}, config.VM_OPTIONS)
    if others := given.keys() - config.QUOTA_CHECKS.keys():
        raise ArgumentError(f"{name}: all workers share one {min(others)}, so give it as an option")
    return name, {key: config.QUOTA_CHECKS[key](key, value) for key, value in given.items()}
