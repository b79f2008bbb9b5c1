"""Tells which of the quotas that a user asked for this host cannot hold a machine to."""

from collections.abc import Iterator

from agentenv._host.config import VmConfig
from agentenv.machines.base import MachineSpec
from agentenv.machines.namespace import cgroups, disks


def unenforced_quotas(config: VmConfig, spec: MachineSpec) -> Iterator[str]:
    controllers = cgroups.find_parents() if config.vcpus or config.mem_size_mib else {}
    if config.vcpus and "cpu" not in controllers:
        yield "vcpus: it gives us no cpu cgroup. `agentenv doctor` says how to mend that."
    if config.mem_size_mib and "memory" not in controllers:
        yield (
            "mem_size_mib exactly: it gives us no memory cgroup, so memory is polled, and a "
            "machine can overshoot for a moment. `agentenv doctor` says how to mend that."
        )
    if disks.outgrows_memory(spec) and not disks.can_use_folder():
        yield (
            "disk_mib: files count against memory, as the cache's file system cannot hold an "
            "overlay. Point AGENTENV_HOME at a local disk."
        )
