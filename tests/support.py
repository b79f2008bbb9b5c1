"""Helpers that tests of every part share."""

import http.server
import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

EMULATED = "EMULATED_HOST" in os.environ

# A limit for commands that never end. It leaves them the time to get going.
BRIEFLY = 3 if EMULATED else 0.5

# A limit that no working command reaches.
AMPLE = 120

NODES_BRIDGE = "ray-nodes"

# Leaves a process in `$!` that has much memory to free, and so outlives its killing by a moment.
SLOW_TO_EXIT = "exec 5< <(exec dd if=/dev/zero bs=100M); head -c1 <&5 >/dev/null"


def program(name):
    """Its path on this host. Without it, the test is skipped."""
    return shutil.which(name) or pytest.skip(f"needs {name}")


def eventually(condition):
    deadline = time.monotonic() + AMPLE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def descendants(pid="self"):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            for child in children.read_text().split():
                found += [int(child), *descendants(child)]
        except OSError:
            continue
    return found


def sleepers(pid="self"):
    found = []
    for each in descendants(pid):
        with suppress(OSError):
            found += [each] * (Path(f"/proc/{each}/comm").read_text() == "sleep\n")
    return found


# A guest's command that prints the pids of its `sleep 999`s.
SLEEPERS = """for line in /proc/[0-9]*/cmdline; do mapfile -d '' words <$line
    [[ ${words[*]} == "sleep 999" ]] && echo ${line//[^0-9]/}; words=; done 2>/dev/null"""


def read_until(stream, wanted):
    seen = b""
    while wanted not in seen:
        more = stream.read1(4096)
        assert more, seen
        seen += more
    return seen


def has_only_loopback():
    """But for the bridge to a test's own Ray nodes."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return all(route.split()[0] == NODES_BRIDGE for route in routes)


def name_for_loopback(monkeypatch):
    """Every name under .example then leads there, and no other does. Returns the look-ups."""
    look_up, asked = socket.getaddrinfo, []

    def on_loopback(host, *arguments, **options):
        asked.append(host)
        if not host.endswith((".example", "127.0.0.1")):
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return look_up("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    return asked


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def guide_code(page, index):
    """A `py` block is one that needs a server or a cluster, so a test of that part runs it."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.findall(r"```py\n(.*?)```", text, re.DOTALL)[index]


def start_python(code, **options):
    argv = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, **options)


def run_python(code, **options):
    with start_python(code, stderr=subprocess.PIPE, **options) as process:
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return output


def reap_orphans(besides=()):
    """Those of a killed trainer come to us, and must die by themselves."""

    def all_gone():
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                continue
        return set(descendants()) <= set(besides)

    eventually(all_gone)


def machine_of(envs, env_id=0):
    return envs.unwrapped._engine._slots[env_id].episode.future.machine


def kill_machine(envs, env_id):
    """It waits, since a guest agent can still answer while its supervisor dies."""
    (process := machine_of(envs, env_id).process).kill()
    assert process.has_exited(AMPLE)


def agent_pid(machine):
    """The process that answers the host. On `namespace`, the machine's own is its supervisor."""
    pid = machine.process.pid
    if machine.spec.backend != "namespace":
        return pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(children[-1])


def write_files(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
    return folder


class Site(http.server.ThreadingHTTPServer):
    """Serves a folder on loopback, and lists the paths that were asked for."""

    daemon_threads = False

    def __init__(
        self, folder, tls=None, handler=http.server.SimpleHTTPRequestHandler, ip="127.0.0.1"
    ):
        self.folder, self.requests = folder, []
        folder.mkdir(exist_ok=True)

        class Handler(handler):
            def __init__(self, *arguments):
                super().__init__(*arguments, directory=folder)

            def log_request(self, *_):
                self.server.requests.append(self.path)

            def log_message(self, *_):
                pass

        super().__init__((ip, 0), Handler)
        self.port = self.server_address[1]
        self.url = f"http{'s' * bool(tls)}://{ip}:{self.port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self._thread = threading.Thread(target=self.serve_forever, args=[0.01])
        self._thread.start()

    def __exit__(self, *exception):
        self.shutdown()
        self._thread.join()
        self.server_close()


def solve(env, task, seed=0):
    """Play a task's solution, and return the last step."""
    first, _ = env.reset(seed=seed, options={"task": task})
    if isinstance(task.solution, str):
        return env.step(task.solution)
    moves = task.solution(first)
    step = env.step(next(moves))
    while not (step[2] or step[3]):
        step = env.step(moves.send(step[0]))
    return step


def default_tasks(env):
    return env.unwrapped._engine.options.tasks


def with_longer_limits(attempt):
    """The first true result of `attempt(seconds)`, for work that must begin within its limit."""
    seconds = BRIEFLY
    while not (result := attempt(seconds)):
        assert seconds < AMPLE, "it never got going"
        seconds *= 2
    return result


def run_until_begun(box, endless, **options):
    """The result of a command that prints "begun", and then runs into its time-out."""

    def attempt(seconds):
        result = box.run(endless, seconds, **options)
        return result.output.startswith("begun") and result

    return with_longer_limits(attempt)


def step_briefly(env, endless, has_begun=lambda observation: True):
    """One step that runs into a short time-out. The env's other steps keep theirs."""
    limits = env.unwrapped._engine.table.step_timeouts_ms
    usual = limits[0]

    def attempt(seconds):
        limits[0] = seconds * 1000
        step = env.step(endless)
        limits[0] = usual
        return has_begun(step[0]) and step

    return with_longer_limits(attempt)


# A zygote's shell has the variables that the zygote started with, and the loop has a descriptor.
HOW_IT_RUNS = """
if mapfile -d '' </proc/$$/environ; [[ " ${MAPFILE[*]} " == *" HOSTNAME=agentenv "* ]]; then
    echo zygote
elif test -e /proc/$$/fd/244; then echo loop; else echo prompt; fi; unset MAPFILE
"""
