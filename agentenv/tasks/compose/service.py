"""A service's keys, and those that give its image, its process and its limits."""

import os
import re
import signal
from collections.abc import Callable
from typing import Any

from agentenv._host import config
from agentenv._host.frozen import Frozen
from agentenv._host.text_files import TABLE_SUFFIXES
from agentenv.images.build_name import Build, name_of
from agentenv.images.oci import ARCHITECTURE
from agentenv.images.sources import as_docker_means_it
from agentenv.tasks.compose import values
from agentenv.tasks.compose.project import Project
from agentenv.tasks.compose.values import Table, flag, inside, keys, naming, refusal, scalar

_READ = (
    "image build entrypoint command environment env_file user working_dir hostname init profiles "
    "container_name links depends_on healthcheck restart deploy scale stop_signal platform tty "
    "stop_grace_period volumes volumes_from configs secrets tmpfs read_only shm_size networks "
    "network_mode extra_hosts mem_limit cpus cap_add cap_drop security_opt sysctls ulimits "
    "cgroup ipc pid userns_mode uts stdin_open"
)
_HARMLESS = (
    "annotations attach cpu_shares develop expose label_file labels logging mem_reservation "
    "mem_swappiness memswap_limit oom_score_adj ports pull_policy pull_refresh_after"
)
_UNSUPPORTED = (
    "blkio_config cpu_count cpu_percent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpuset "
    "dns dns_opt dns_search domainname group_add isolation mac_address models oom_kill_disable "
    "pids_limit post_start pre_stop storage_opt"
)
_OF_HOST = (
    "cgroup_parent credential_spec device_cgroup_rules devices external_links gpus privileged "
    "provider runtime use_api_socket"
)
_BUILD = (
    "context dockerfile target args platforms network "
    "cache_from cache_to labels no_cache provenance pull sbom shm_size tags ulimits"
)
_UNSUPPORTED_BUILD = "additional_contexts dockerfile_inline extra_hosts isolation secrets"
_RESTARTS = {"no": "no", "on-failure": "on-failure", "always": "always", "unless-stopped": "always"}
_RESTART_CONDITIONS = {"none": "no", "on-failure": "on-failure", "any": "always"}
_PLATFORM = re.compile(rf"linux(/(amd64|x86_64|{ARCHITECTURE})(/v\d)?)?")


def checked(service: Table) -> Table:
    return keys("the service", service, f"{_READ} {_HARMLESS}", _UNSUPPORTED, _OF_HOST)


def _check_platform(value: Any) -> None:
    if value and not _PLATFORM.fullmatch(scalar(value).lower()):
        raise refusal(f"platform: {value}")


def _resolved(project: Project, pairs: Table) -> dict[str, str]:
    """A name with no value takes the variable's, and is left out if there is none."""
    found = {k: project.variables.get(k) if each is None else each for k, each in pairs.items()}
    return {name: value for name, value in found.items() if value is not None}


def _built_image(project: Project, given: Table) -> str:
    build = keys("build", given, _BUILD, _UNSUPPORTED_BUILD, "entitlements privileged ssh")
    if build.get("network", "default") not in ("default", "host"):  # Ours has its own rules.
        raise refusal(f"network: {build['network']}")
    for platform in values.items(build.get("platforms")):
        _check_platform(platform)
    context = inside(project.root, build.get("context", project.folder))
    path = inside(project.root, context / scalar(build.get("dockerfile") or "Dockerfile"))
    if path.suffix.lower() in TABLE_SUFFIXES:  # The builder would take it for a recipe.
        raise refusal(f"a dockerfile whose name ends in {path.suffix}")
    if not re.fullmatch(r"[\w.-]*", target := scalar(build.get("target", ""))):
        raise refusal(f"the target {target!r}", "is not a stage's name")
    arguments = _resolved(project, build["args"])
    return name_of(Build(path, target, context, arguments)) if os.path.isfile(path) else ""


def _image(project: Project, service: Table) -> str:
    _check_platform(service.get("platform"))
    if "build" in service:
        with naming("build"):
            if built := _built_image(project, service["build"]):
                return built
    elif not service.get("image"):
        raise refusal("it", "has neither an image nor a build")
    with naming("image"):
        return as_docker_means_it(name) if (name := scalar(service.get("image", ""))) else ""


def _environment(project: Project, service: Table) -> Frozen[str]:
    given, filed = service.get("environment", {}), dict[str, str]()
    with naming("env_file"):
        for entry in service.get("env_file", ()):
            file = keys("env_file", entry, "path required", "format")
            path = inside(project.root, file["path"])
            if os.path.exists(path) or flag(file.get("required", True)):
                filed = project.variables.read(path, filed)
    return Frozen(_resolved(project, filed | given))


def _health(given: Any) -> Table:
    known = "test disable interval timeout retries start_period start_interval"
    if not (check := keys("healthcheck", given, known)):
        return {}
    test = check.get("test", [])
    match ["CMD-SHELL", test] if isinstance(test, str) else config.texts("test", test):
        case words if flag(check.get("disable", False)) or "NONE" in words[:1]:
            return {"health": ()}
        case ["CMD", *command] if command:
            health: tuple[str, ...] | None = tuple(command)
        case ["CMD-SHELL", *command] if command:
            health = ("/bin/sh", "-c", *command)
        case []:
            health = None
        case _:
            raise refusal("test", "must be NONE, or CMD or CMD-SHELL and a command")
    # To Docker, 0 means the default.
    defaults = {"start_period": 0, "interval": 30, "timeout": 30}
    start, interval, timeout = (values.duration(check.get(k, 0)) or v for k, v in defaults.items())
    retries = values.number(check.get("retries", 0)) or 3
    total = min(start + retries * (interval + timeout), config.MAX_SECONDS)
    return {"health": health, "probe_timeout": timeout, "timeout": total}


def _check_count(value: Any) -> Table:
    if values.number(value) != 1:
        raise refusal(f"{value} replicas", "are not supported")
    return {}


def _deploy(given: Any) -> Table:
    known = "mode replicas resources restart_policy"
    swarms = "endpoint_mode labels placement rollback_config update_config"
    deploy = keys("deploy", given, f"{known} {swarms}")
    _check_count(deploy.get("replicas", 1))
    with naming("resources"):
        resources = keys("resources", deploy.get("resources"), "limits reservations")
        reserved = resources.get("reservations")
        keys("reservations", reserved, "cpus memory", "", "devices generic_resources")
        limits = keys("limits", resources.get("limits"), "cpus memory", "pids")
        found: dict[str, Any] = {
            "cpus": values.number(limits.get("cpus") or 0),
            "mem_size_mib": values.mebibytes(limits.get("memory") or 0),
        }
    if "restart_policy" in deploy:
        known = "condition max_attempts delay window"  # Only Swarm reads the last two.
        policy = keys("restart_policy", deploy["restart_policy"], known)
        found["max_restarts"] = _restart_limit(policy.get("max_attempts", 0))
        condition = config.one_of("condition", policy.get("condition", "any"), _RESTART_CONDITIONS)
        found["restart"] = _RESTART_CONDITIONS[condition]
    return {field: value for field, value in found.items() if value}


def _restart_limit(value: Any) -> int:
    return config.whole_number("the limit", config.as_typed(scalar(value)), 0, 65535)


def _restart(value: Any) -> Table:
    policy, _, limit = scalar(value).partition(":")
    restart = _RESTARTS[config.one_of("policy", policy, _RESTARTS)]
    return {"restart": restart, "max_restarts": _restart_limit(limit or 0)}


def _signal(value: Any) -> int:
    if (name := scalar(value).upper().removeprefix("SIG")).isdecimal():
        return config.whole_number("the signal", config.as_typed(name), 1, signal.SIGRTMAX)
    numbers = {key[3:]: each.value for key, each in signal.Signals.__members__.items()}
    numbers |= {f"RTMIN+{step}": numbers["RTMIN"] + step for step in range(1, 16)}
    return numbers[config.one_of("signal", name, numbers)]


# Each key's fields of `Container`. Of two keys with one field, the later wins.
_FIELDS: dict[str, Callable[[Any], Table]] = {
    "entrypoint": lambda value: {"entrypoint": values.words(value)},
    "command": lambda value: {"command": values.words(value)},
    "user": lambda value: {"user": scalar(value)},
    "working_dir": lambda value: {"workdir": scalar(value)},
    "hostname": lambda value: {"hostname": scalar(value)},
    "init": lambda value: {"has_init": flag(value)},
    "healthcheck": _health,
    "restart": _restart,
    "stop_signal": lambda value: {"stop_signal": _signal(value)},
    "stop_grace_period": lambda value: {"stop_timeout": values.duration(value)},
    "read_only": lambda value: {"is_read_only": flag(value)},
    "shm_size": lambda value: {"shm_mib": values.mebibytes(value) or 64},
    "mem_limit": lambda value: {"mem_size_mib": values.mebibytes(value) or None},
    "cpus": lambda value: {"cpus": values.number(value) or None},
    "scale": _check_count,
    "deploy": _deploy,
}


def read_process(project: Project, service: Table, is_policys: bool) -> Table:
    fields: dict[str, Any] = {}
    for key, read in _FIELDS.items():
        if key in service and (service[key] != "" or key in ("entrypoint", "command")):
            with naming(key):
                fields |= read(service[key])
    # These keep a bare shell from ending, and do nothing for a command with arguments. The
    # policy's container outlives its command anyway.
    for key in ("tty", "stdin_open"):
        count = len(fields.get("entrypoint", ())) + len(fields.get("command", ()))
        if flag(service.get(key, False)) and count < 2 and not is_policys:
            raise refusal(key, "is supported only beside a command such as `sleep infinity`")
    return fields | {"image": _image(project, service), "env": _environment(project, service)}
