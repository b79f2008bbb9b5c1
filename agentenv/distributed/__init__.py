"""The same vector env, spread over a Ray cluster. It needs the extra `ray`; see docs/scaling.md."""

from agentenv.distributed.env import make_vec
from agentenv.distributed.manager import DistributedEnvManager

__all__ = ["DistributedEnvManager", "make_vec"]
