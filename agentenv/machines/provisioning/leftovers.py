"""What a set-up leaves on a machine besides files, which a snapshot on `namespace` would lose."""

import os
import re
import shlex

from agentenv.machines.base import Machine
from agentenv.machines.guest.state import Service

_RESTART_SECONDS = 60
_GATEWAY_LINK_ADDRESS = "198.18.0.2"

# Mounts, System V IPC, loopback's addresses and routes, and sysctls. The other links are ours.
_LIST_KERNEL_STATE = """
while read -r _ point _; do echo "$point"; done </proc/self/mounts
for table in /proc/sysvipc/*; do
    lines=0; while read -r _; do lines=$((lines + 1)); done <$table; echo $lines
done
while read -r first second rest; do
    case "$second $rest" in "host LOCAL") echo "address $address" ;; *) address=$second ;; esac
done </proc/net/fib_trie
while read -r link rest; do test $link != lo || echo $rest; done </proc/net/route
cd /proc/sys; exec 2>&-
for setting in net/core/* net/ipv4/* kernel/shm* kernel/msg* kernel/sem; do
    test -f $setting && read -r value <$setting && echo $value
done
"""

_COUNT_PORTS = "$(cat /proc/net/tcp /proc/net/tcp6 2>&- | grep -c ':0000 0A ')"

# The guest agent's children outside the containers, after the number of ports they listen on.
_LIST_JOBS = r"""
exec 2>/dev/null
held=$(for job in /proc/[0-9]*; do
    test $job != /proc/1 && test $job/ns/pid -ef /proc/1/ns/pid && ls -l $job/fd
done)
cat /proc/net/tcp /proc/net/tcp6 | while read -r _ _ _ state _ _ _ _ _ inode _; do
    case $state$held in 0A*"socket:[$inode]"*) echo ;; esac
done | grep -c ''
for job in /proc/[0-9]*; do
    test $job != /proc/$$ && test $job/ns/pid -ef /proc/1/ns/pid || continue
    grep -q '^PPid:.1$' $job/status || continue
    printf '\036'; grep '^[UG]id:' $job/status; printf '\037'; (cd -P $job/cwd && printf %s "$PWD")
    printf '\037'; cat $job/cmdline; printf '\037'; cat $job/environ
done
"""


async def _inspect(machine: Machine, script: str) -> bytes:
    (pipeline := machine.pipeline()).inspect("listing", script)
    return (await machine.execute(pipeline))["listing"].data


async def kernel_state(machine: Machine) -> bytes:
    ours = {address for link in machine.client.state.layout.links for _, address in link}
    lines = (await _inspect(machine, _LIST_KERNEL_STATE)).splitlines()
    dropped = {f"address {address}".encode() for address in (*ours, _GATEWAY_LINK_ADDRESS)}
    return b"\n".join(line for line in lines if line not in dropped)


async def restart_of_jobs(machine: Machine) -> Service | None:
    """A service that starts the set-up's background jobs again, and waits for their ports.

    Raises ValueError if one is a part of the script, whose state only its process has.
    """
    ports, *jobs = os.fsdecode(await _inspect(machine, _LIST_JOBS)).split("\x1e")
    lines = [f"ports=$(({_COUNT_PORTS} + {int(ports)}))"]
    for job in jobs:
        ids, directory, command, variables = job.split("\x1f")
        words = command.split("\0")[:-1]
        if len(words) < 1 or words[-1].startswith("/dev/agentenv/"):
            raise ValueError("a background job is a part of the script")
        user = ":".join(re.findall(r"id:\t(\d+)", ids))
        kept = [
            each for each in variables.split("\0")[:-1] if not each.startswith("AGENTENV_SEED=")
        ]
        start = shlex.join(["as-user", user, "env", "-i", *kept, *words])
        lines.append(f"cd {shlex.quote(directory)}; {start} >/dev/null 2>&1 &")
    lines.append(f"until test {_COUNT_PORTS} -ge $ports; do sleep 0.05; done")
    return Service("the set-up's jobs", "\n".join(lines), _RESTART_SECONDS) if jobs else None
