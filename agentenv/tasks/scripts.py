"""The shell scripts that a task's declarations stand for. Any POSIX shell can run them."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from agentenv._host.network_rules import Rules
from agentenv.images.image import Settings
from agentenv.machines.guest.api import exports, log_of
from agentenv.machines.guest.state import Service
from agentenv.machines.network.variables import proxy_variables

IDLE_COMMAND = ("sh", "-c", "sleep infinity")  # what Harbor gives the image's entry point

SERVICE_TIMEOUT = 60

# Images need have no useradd. The last line fails by name where the host maps only root.
_ADD_ACCOUNT = """
add_account() {
    if ! grep -q "^$1:" /etc/passwd; then
        id=1000
        while grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
        echo "$1:x:$id:$id::/home/$1:$(command -v bash || echo /bin/sh)" >>/etc/passwd
        echo "$1:x:$id:" >>/etc/group
        test ! -e /etc/shadow || echo "$1:*:1::::::" >>/etc/shadow
        mkdir -p "/home/$1" && chown "$id:$id" "/home/$1" && chmod 750 "/home/$1"
    fi && as-user "$1" true
}
set -e
"""

# A command that ends well has put itself in the background.
_AWAIT_HEALTH = """
until {{ {health}; }} >/dev/null 2>&1; do
    if test "$pid" && ! kill -0 "$pid" 2>/dev/null; then
        wait "$pid" || exit
        pid=
    fi
    sleep 0.05
done
"""


def printf(data: bytes) -> str:
    """A command that prints exactly these bytes."""
    escaped = re.sub(rb"[^\n\t -~]|[%\\']|^-", lambda match: b"\\%03o" % match[0][0], data)
    return f"printf '{escaped.decode()}'"


def add_accounts(names: Sequence[str]) -> str:
    return _ADD_ACCOUNT + "".join(f"add_account {name}\n" for name in names)


def give_to(user: str, directory: str, trees: Sequence[str]) -> str:
    """Make the working directory and the task's files an account's own."""
    owner = f'"$(id -u {user}):$(id -g {user})"'
    return f"chown {owner} {shlex.quote(directory)}" + "".join(
        f" && chown -hR {owner} ./{shlex.quote(path)}" for path in trees if directory != "/"
    )


def as_the_policy(user: str | None) -> str:
    """The words before a command of a Harbor task's set-up, which knows the IMAGE_USER."""
    return f"as-user {shlex.quote(user)}" if user else '${IMAGE_USER:+as-user "$IMAGE_USER"}'


def retry(command: str, seconds: float, complaint: str) -> str:
    """One command, which runs another until it succeeds or the time is up."""
    return (
        f"(tries={math.ceil(seconds * 4)}; until {command}; do test $((tries -= 1)) -ge 0 || "
        f"{{ echo {shlex.quote(complaint)}; exit 1; }}; sleep 0.25; done)"
    )


def image_facts(image: Settings) -> str:
    """For the scripts of a Harbor task, which is read before its image is."""
    facts = {"IMAGE_USER": image.user, "IMAGE_WORKDIR": image.workdir or "/"}
    return "".join(f"{name}={shlex.quote(value)}; " for name, value in facts.items())


def network_prelude(network: Rules, phase: str, neighbours: Sequence[str]) -> str:
    """Swap the policy's way to the proxy for this phase's."""
    if variables := proxy_variables(network, phase, neighbours):
        return exports(variables)
    inherited = proxy_variables(network, "agent")
    return f"unset {' '.join(inherited)}; " if inherited else ""


def _image_functions(image: Settings) -> str:
    """`entrypoint [ARGUMENT...]` and `healthcheck` do what Docker would."""
    return (
        f"entrypoint() {{ test $# != 0 || set -- {shlex.join(image.cmd)}; "
        f'exec {shlex.join(image.entrypoint)} "$@"; }}; '
        f"healthcheck() {{ {shlex.join(image.healthcheck) or ':'}; }}; "
    )


def idles(declared: Mapping[str, Any], image: Settings) -> bool:
    """Whether a service would only keep a container alive, as Harbor's default does."""
    command = shlex.join(["entrypoint", *IDLE_COMMAND])
    return declared == {"command": command} and not image.entrypoint


def service(name: str, declared: Mapping[str, Any], image: Settings) -> Service:
    user = declared.get("user", image.user)

    def in_new_shell(command: str) -> str:
        as_user = f"as-user {shlex.quote(user)} " if user else ""
        script = exports(declared.get("env", {})) + _image_functions(image) + command
        return f'{as_user}"${{BASH:-/bin/sh}}" -c {shlex.quote(script)}'

    # The log is removed first, as in a fork the policy may have left a symlink there.
    log = log_of(name)
    script = (
        f"mkdir -p /var/log; rm -f {log}\n{in_new_shell(declared['command'])} >{log} 2>&1 & pid=$!"
    )
    if health := declared.get("health"):
        script += _AWAIT_HEALTH.format(health=in_new_shell(health))
    return Service(name, script, declared.get("timeout", SERVICE_TIMEOUT))
