"""Firecracker microVMs as a Gymnasium vector environment.

The names below are the public API. Every other module and name may change.
"""

from agentenv.engine.family import Family, Step
from agentenv.engine.spaces import AnyText
from agentenv.envs.numeric import numeric
from agentenv.envs.old_gym import OldGym
from agentenv.envs.pool.pool import Pool
from agentenv.envs.registration import make, make_vec, register
from agentenv.envs.web_browser.miniwob import miniwob_tasks
from agentenv.envs.wrappers import surprise, vary
from agentenv.errors import (
    AgentEnvError,
    ArgumentError,
    ArgumentTypeError,
    GuestFileError,
    HostError,
    ImageError,
    MachineError,
    PoolTimeoutError,
    ProcessTimeoutError,
    SnapshotError,
    TaskError,
    UsageError,
)
from agentenv.evaluation.evaluating import evaluate
from agentenv.evaluation.recording import record
from agentenv.evaluation.soundness import check
from agentenv.integrations.monitoring.monitor import monitor
from agentenv.sandbox.commands import ExecResult
from agentenv.sandbox.files import FileInfo
from agentenv.sandbox.process import Process
from agentenv.sandbox.sandbox import Result, Sandbox
from agentenv.sandbox.snapshot import Snapshot
from agentenv.tasks.catalog import builtin_tasks
from agentenv.tasks.grading.outcome import Outcome
from agentenv.tasks.loading import load_tasks, split
from agentenv.tasks.task import Task

__version__ = "0.1.0"

__all__ = [
    "AgentEnvError",
    "AnyText",
    "ArgumentError",
    "ArgumentTypeError",
    "ExecResult",
    "Family",
    "FileInfo",
    "GuestFileError",
    "HostError",
    "ImageError",
    "MachineError",
    "OldGym",
    "Outcome",
    "Pool",
    "PoolTimeoutError",
    "Process",
    "ProcessTimeoutError",
    "Result",
    "Sandbox",
    "Snapshot",
    "SnapshotError",
    "Step",
    "Task",
    "TaskError",
    "UsageError",
    "builtin_tasks",
    "check",
    "evaluate",
    "load_tasks",
    "make",
    "make_vec",
    "miniwob_tasks",
    "monitor",
    "numeric",
    "record",
    "register",
    "split",
    "surprise",
    "vary",
]
