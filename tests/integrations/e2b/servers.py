"""A real server in a process of its own."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.parse
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tests.support import AMPLE, descendants, eventually, is_running


def actors_on(nodes, *ids):
    """The pids of the servers' actors, on those nodes or on all."""
    found = []
    for node in ids or nodes.running:
        for pid in descendants(nodes.running[node].pid):
            with suppress(psutil.Error):
                if is_running(pid) and psutil.Process(pid).name().startswith("ray::Sandbox"):
                    found.append(pid)
    return found


def descriptors_of(pid):
    found = []
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(entry))
    return found


def tcp_states(pid):
    """By socket, in its network namespace. psutil sees only those of our own."""
    tables = (Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = (row.split() for table in tables for row in table.splitlines()[1:])
    return {f"socket:[{row[9]}]": row[3] for row in rows}


class Server:
    """Once it has ended, it must have left no process, and have said only what was `expected`.

    With `nodes`, its sandboxes run on those.
    """

    def __init__(self, state, *flags, backend="namespace", env=(), prefix=(), nodes=None):
        self.nodes, self._others = nodes, actors_on(nodes) if nodes else []
        self.expected, self._errors = (), tempfile.TemporaryFile("w+")  # noqa: SIM115
        argv = [sys.executable, "-m", "agentenv", "serve", "--api", "e2b", "--json", "--port", "0"]
        argv += ["--backend", backend, "--state", state, *flags]
        argv += ["--ray", nodes.address] if nodes else []
        self.process = subprocess.Popen(
            list(map(str, [*prefix, *argv])),
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | dict(env),
        )
        with self.process.stdout:
            said = json.loads(self.process.stdout.readline() or "null")
        assert said, self.errors()
        self.url, self.key = said["url"], said["api_key"]
        self.port = urllib.parse.urlsplit(self.url).port

    @property
    def variables(self):
        return {"E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url, "E2B_API_KEY": self.key}

    def errors(self):
        self._errors.seek(0)
        return self._errors.read()

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=AMPLE))

    def ask(self, method, path, body=None, headers=None):
        """Returns the response, with its `body`. Unless there are `headers`, it shows the key."""
        data = json.dumps(body) if isinstance(body, dict) else body
        with self.connect() as connection:
            connection.request(method, path, data, headers or {"X-API-Key": self.key})
            response = connection.getresponse()
            response.body = response.read()
        return response

    def sandbox_ids(self):
        listed = json.loads(self.ask("GET", "/v2/sandboxes?limit=1000").body)
        return [each["sandboxID"] for each in listed]

    def owners(self):
        """The pids of the processes that start its machines."""
        actors = actors_on(self.nodes) if self.nodes else []
        return [self.process.pid, *(pid for pid in actors if pid not in self._others)]

    def machines(self):
        return [pid for owner in self.owners() for pid in descendants(owner)]

    def holdings(self):
        """Its processes, and its descriptors but for TCP connections."""
        return len(self.machines()), sum(
            len(links := descriptors_of(pid)) - len(tcp_states(pid).keys() & links)
            for pid in self.owners()
        )

    def stop(self, *, is_killed=False):
        if self.process.returncode is not None:
            return
        machines = self.owners() + self.machines()
        self.process.kill() if is_killed else self.process.terminate()
        status = self.process.wait()
        with self._errors:
            errors = re.sub(r"(?m)^\S*\(SandboxActor [^)]*\)\S* ", "", self.errors())
        eventually(lambda: not any(map(is_running, machines)))
        expected = ("Getting the image", "note: This host cannot enforce", *self.expected)
        assert all(line.startswith(expected) for line in errors.splitlines()), errors
        assert is_killed or status == 0, status

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


def headers_of(sandbox):
    """What the SDK sends to a sandbox's envd."""
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
