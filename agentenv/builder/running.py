"""Runs one RUN step on a machine of its own."""

import dataclasses
import os
import shlex
from pathlib import Path

from agentenv._host.filetree import FileTree, Node
from agentenv._host.network_rules import Rules
from agentenv._host.userns.ids import choose_id_map
from agentenv.builder.mounting import Mounting
from agentenv.builder.mounts import Files
from agentenv.builder.options import BuildOptions
from agentenv.builder.steps import SCRIPT_PATH, Run
from agentenv.errors import ImageError
from agentenv.images.image import Image, Settings
from agentenv.machines.base import MachineSpec
from agentenv.machines.capabilities import CAPABILITIES
from agentenv.machines.guest.client import GuestClient
from agentenv.machines.guest.sidecars import NAME_SERVER
from agentenv.machines.network.variables import looks_offline, proxy_variables
from agentenv.machines.provisioning.launch_spec import LaunchSpec
from agentenv.machines.provisioning.provisioner import temporary_machine

DISK_MIB = 32 << 10
RUN_TIMEOUT = 3600

_OUTPUT_BYTES = 4096


def run(step: Run, base: Image, options: BuildOptions, tree: FileTree, place: Path) -> None:
    """`tree` has the base's files, and gets the step's changes. Their data goes into `place`."""
    network = Rules(build=options.network if step.has_network else None)
    name_server = [Files("/etc/resolv.conf", Node.file(NAME_SERVER), is_read_only=False)]
    mounting = Mounting([*name_server * network.needs_proxy, *step.mounts], options.secrets, tree)
    variables = proxy_variables(network, "build") | mounting.variables
    spec = MachineSpec(
        options.backend,
        dataclasses.replace(base, settings=Settings(workdir="/")),
        vcpus=min(len(os.sched_getaffinity(0)), 8),
        mem_size_mib=options.mem_size_mib,
        max_processes=4096,
        disk_mib=DISK_MIB,
        kernel_image=options.kernel_image,
        jailer=options.jailer,
        building=True,
    )
    with temporary_machine(LaunchSpec(spec, network=network, needs_shell=False)) as machine:
        client = machine.client
        client.unpack([(SCRIPT_PATH, Node.file(step.script.encode(), 0o755))])
        mounting.mount(client)
        client.set_profile(step.profile.with_variables(variables))
        client.start_shell(mounting.read_only, startup_files=False)
        _execute(step, client)
        client.start_shell(startup_files=False)  # It ends whatever the command left running.
        mounting.unmount(client)
        client.download(tree, place / "changes", spec.max_changed_bytes)
    mounting.restore(tree)
    tree.remove("/dev/shm")


def conditions(step: Run, options: BuildOptions) -> object:
    """What can make the same step give other files on another host."""
    hosts = options.network.entries if options.network and step.has_network else ()
    has_one_id = not CAPABILITIES[options.backend].has_own_ids and choose_id_map().count == 1
    return options.backend, has_one_id, sorted(set(map(repr, hosts)))


def _execute(step: Run, client: GuestClient) -> None:
    reply = client.run(f"(exec {shlex.join(step.words)})", RUN_TIMEOUT, _OUTPUT_BYTES)
    if reply.timed_out:
        raise ImageError(f"it took more than {RUN_TIMEOUT} s:\n{reply.text}".rstrip())
    if reply.status:
        hint = (
            "\nIt seems to need the network: open its hosts for the build in allowed_domains."
            if step.has_network
            else "\nIt seems to need the network, but has --network=none."
        )
        output = reply.text.rstrip() + (hint if looks_offline(reply.text) else "")
        raise ImageError(f"it exited with status {reply.status}:\n{output}")
