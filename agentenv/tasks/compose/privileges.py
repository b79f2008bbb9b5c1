"""What a service may do: capabilities, security options, sysctls, ulimits and namespaces."""

import re
from typing import Any

from agentenv._host import config
from agentenv._host.frozen import Frozen
from agentenv.tasks.compose.values import (
    REACHES_HOST,
    Table,
    flag,
    keys,
    naming,
    number,
    refusal,
    scalar,
)

# In the order of Linux's numbers.
_ALL = (
    "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE "
    "NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO "
    "SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME "
    "SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG "
    "WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE"
)
_BITS = {name: 1 << bit for bit, name in enumerate(_ALL.split())}
# Those of csrc/capabilities.h, and four that a task does as well without: Docker grants MKNOD
# unasked, a process can trace those of its own user, and the last two only tune speed.
_ADDABLE = (
    "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP SETFCAP NET_BIND_SERVICE NET_RAW "
    "SYS_CHROOT AUDIT_WRITE MKNOD SYS_PTRACE IPC_LOCK SYS_NICE"
)
_NAMESPACED_SYSCTL = re.compile(
    r"(net|fs\.mqueue)(\.[\w-]+)+|kernel\.(msg(max|mnb|mni)|sem|shm(all|max|mni|_rmid_forced))"
)
_HARMLESS_OPTIONS = {("seccomp", "unconfined"), ("apparmor", "unconfined"), ("label", "disable")}
_LEAST_ULIMIT = 1024
_OWN_NAMESPACES = {
    "cgroup": ["private"],
    "ipc": ["private", "shareable"],
    "pid": [],
    "userns_mode": [],
    "uts": [],
}


def _capabilities(service: Table, key: str) -> set[str]:
    return {each.upper().removeprefix("CAP_") for each in config.texts(key, service.get(key, ()))}


def _dropped(service: Table) -> int:
    added, dropped = _capabilities(service, "cap_add"), _capabilities(service, "cap_drop")
    if refused := sorted(added.difference(_ADDABLE.split())):
        raise refusal(f"cap_add: {', '.join(refused)}")
    with naming("cap_drop"):
        for name in dropped - {"ALL"}:
            config.one_of("capability", name, _BITS)
    return sum(_BITS[name] for name in (set(_BITS) if "ALL" in dropped else dropped) - added)


def _has_no_new_privileges(service: Table) -> bool:
    is_set = False
    for option in config.texts("the options", service.get("security_opt", ())):
        name, _, value = option.partition("=" if "=" in option else ":")
        if name == "no-new-privileges":
            is_set = flag(value or True)
        elif (name, value) not in _HARMLESS_OPTIONS:
            raise refusal(option)
    return is_set


def _check_ulimits(given: Any) -> None:
    """A guest's own stay. Files raise these as a precaution, but lower them to some end."""
    refused = "as core cpu data fsize locks msgqueue nice rss rtprio rttime sigpending stack"
    for name, limit in keys(
        "ulimits", _soft_limits(given), "nofile memlock nproc", refused
    ).items():
        if name in ("nofile", "nproc") and scalar(limit) != "-1" and number(limit) < _LEAST_ULIMIT:
            raise refusal(f"{name} below {_LEAST_ULIMIT}")


def _soft_limits(given: Any) -> Table:
    limits = config.table("ulimits", given or {}).items()
    return {name: each.get("soft") if isinstance(each, dict) else each for name, each in limits}


def read_privileges(service: Table) -> Table:
    for key, own in _OWN_NAMESPACES.items():
        if (mode := service.get(key)) and mode not in own:
            what = f"{key}: {mode}"
            raise refusal(what, REACHES_HOST) if mode == "host" else refusal(what)
    with naming("ulimits"):
        _check_ulimits(service.get("ulimits"))
    for name, value in (sysctls := service.get("sysctls", {})).items():
        if not _NAMESPACED_SYSCTL.fullmatch(name):
            raise refusal(f"sysctls: {name}", REACHES_HOST)
        config.text(f"sysctls: {name}", value)
    with naming("security_opt"):
        no_new_privileges = _has_no_new_privileges(service)
    return {
        "dropped_capabilities": _dropped(service),
        "no_new_privileges": no_new_privileges,
        "sysctls": Frozen(sysctls),
    }
