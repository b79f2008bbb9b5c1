"""What the benchmarks share."""

import os
import time
from contextlib import closing

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import agentenv
from bench.baselines.bubblewrap import BubblewrapEnv

EMULATED = "EMULATED_HOST" in os.environ

# The baselines have no tasks, so ours has nothing to set up.
PLAIN = {"tasks": [agentenv.Task("")], "max_episode_steps": None, "step_timeout": 60}


def think(backend):
    """Stands for the trainer's own work, in which spares get ready and the dead are cleared."""
    time.sleep(1.5 if EMULATED else 0.2 if backend == "firecracker" else 0.03)


def rounds(backend):
    return 20 if EMULATED else 50 if backend == "firecracker" else 300


def vector_env(system, size):
    if system == "agentenv":
        return agentenv.make_vec("Terminal-v0", size, backend="namespace", **PLAIN)
    if system == "ray":
        from agentenv import distributed

        return distributed.make_vec("Terminal-v0", size, backend="namespace", **PLAIN)
    if system == "bubblewrap-sync":
        return closing(SyncVectorEnv([BubblewrapEnv] * size))
    return closing(AsyncVectorEnv([BubblewrapEnv] * size, shared_memory=False))
