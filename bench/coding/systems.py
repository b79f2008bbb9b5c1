"""The ways to play the row's episodes. Each gives a context manager with `run` and `grade`."""

import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import agentenv
from agentenv.tasks.task import conventions_of
from bench import inputs

_PATH = "/opt/miniconda3/envs/testbed/bin:/opt/miniconda3/bin:/usr/local/bin:/usr/bin:/bin"


def unreclaimable_memory():
    kinds = ("AnonPages", "Shmem", "SUnreclaim", "PageTables", "KernelStack", "Percpu")
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * sum(int(line[1]) for line in lines if line[0][:-1] in kinds)


@contextmanager
def in_env(task, **options):
    with agentenv.make("Terminal-v0", tasks=[task], **{"backend": "namespace"} | options) as env:
        env.reset()

        def grade():
            _, reward, _, _, info = env.step("submit")
            assert not info["error"], info["error"]
            return reward

        yield SimpleNamespace(run=lambda command: env.step(command)[0], grade=grade)


@contextmanager
def in_adapter(task):
    """With the interpreter of mini-swe-agent's own Docker environment."""
    from agentenv.integrations.mini_swe_agent import Environment

    env = Environment(task=task, backend="namespace", interpreter=["bash", "-lc"], timeout=600)
    try:
        yield SimpleNamespace(
            run=lambda command: env.execute({"command": command})["output"],
            grade=lambda: env.grade()["reward"],
        )
    finally:
        env.cleanup()


class Docker:
    """An engine of its own, from the unpacked packages. Containers have no network."""

    def __init__(self):
        self._stack = ExitStack()
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir=inputs.CACHE)))
        sockets = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/run"))
        programs = f"{inputs.DOCKER}/usr/bin:{inputs.DOCKER}/usr/sbin:/usr/bin:/usr/sbin"
        self._variables = {"PATH": programs, "DOCKER_HOST": f"unix://{sockets}/socket"}
        self._client = shutil.which("docker", path=programs)
        daemon = subprocess.Popen(
            [
                *(shutil.which("dockerd", path=programs), "--host", f"unix://{sockets}/socket"),
                *("--data-root", folder, "--exec-root", sockets, "--pidfile", f"{sockets}/pid"),
                *("--iptables=false", "--bridge=none", "--ip-forward=false"),
            ],
            env=self._variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._stack.callback(daemon.wait)
        self._stack.callback(daemon.terminate)
        while self("info", check=False).returncode:
            assert daemon.poll() is None, "dockerd did not start"
            time.sleep(0.2)

    def close(self):
        self._stack.close()

    def __call__(self, *words, check=True, **options):
        merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [self._client, *words]
        return subprocess.run(command, env=self._variables, check=check, **merged, **options)

    def _container(self, image, removals):
        started = self("run", "-d", "--network", "none", "-w", "/testbed", image, "sleep", "2h")
        name = started.stdout.split()[-1]
        removals.callback(self, "rm", "-f", name)
        return name

    @contextmanager
    def episode(self, task, *, is_careful):
        """mini-swe-agent runs `bash -lc`. A careful user sets the PATH instead."""
        shell = ["env", f"PATH={_PATH}", "bash", "-c"] if is_careful else ["bash", "-lc"]
        with ExitStack() as removals:
            name = self._container(task.image, removals)

            def run(command):
                return self("exec", name, *shell, command, check=False).stdout

            def grade():
                """As SWE-bench's harness does, but in one `exec`, and with no wait for removal."""
                patch = self("exec", name, "bash", "-c", "git add -A && git diff --cached").stdout
                script = f"git apply - <<'PATCH'\n{patch}PATCH\n{task.tests['eval.sh'].decode()}"
                clean = self._container(task.image, removals)
                words = "exec", "-i", clean, "sh", "-c", "cat >/eval.sh; bash /eval.sh 2>&1"
                log = self(*words, input=script, check=False).stdout
                return float(not conventions_of(task).repository.judge.rule(log, task).unmet)

            yield SimpleNamespace(run=run, grade=grade, commit=lambda: self("commit", name))
