"""Groups of 8 mend a planted bug in sqlparse, run its pytest suite, and are graded by it."""

import collections
import functools
import subprocess
import time
from contextlib import closing

import pytest
from gymnasium.vector import AsyncVectorEnv

import agentenv
from agentenv._host.config import VmConfig
from agentenv.images.cache import store
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.formats.archives import tar_chunks
from agentenv.sandbox.resolution.machines import resolve
from bench import inputs
from bench.baselines.repository import RepositoryEnv
from bench.support import settle

GROUP_SIZE, GROUPS = 8, 2

FILE, RIGHT, WRONG = "sqlparse/utils.py", "val = val[1:-1]", "val = val[1:]"
PYTEST = "python -m pytest -q tests"
GRADING = f"cd /app && {PYTEST}"

# Each phase's commands, with what their output must hold.
PHASES = {
    "reset": [("ls", "pyproject.toml")],
    "edit": [
        ("grep -rn remove_quotes --include='*.py' .", FILE),
        ("cat tests/test_utils.py", "def test_remove_quotes"),
        (f"grep -n -A8 'def remove_quotes' {FILE}", WRONG),
        (rf"sed -i 's/val = val\[1:\]/{RIGHT}/' {FILE}", ""),
        ("sed -i '1i * Remove the closing quote too.' CHANGELOG", ""),
        (f"grep -n -A8 'def remove_quotes' {FILE}", RIGHT),
    ],
    "pytest": [(PYTEST, " passed")],
    "grading": [("submit", "")],
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    if not inputs.SDIST.exists():
        pytest.skip("`python -m bench.inputs` has not fetched the repository.")
    folder = tmp_path_factory.mktemp("repository")
    subprocess.run(["tar", "-xof", inputs.SDIST, "--strip-components=1", "-C", folder], check=True)
    source = (folder / FILE).read_text()
    assert source.count(RIGHT) == 1
    (folder / FILE).write_text(source.replace(RIGHT, WRONG))
    return folder


def our_envs(repository):
    task = agentenv.Task(
        "Quoted names keep their closing quote. Mend that, then run `submit`.",
        image="python",
        files={"/app": repository},
        read_only=["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/app/tests"],
        verify=f"cd /app && untrusted {PYTEST}",
    )
    options = {"backend": "namespace", "autoreset_mode": "Disabled", "step_timeout": 60}
    return agentenv.make_vec(
        "Terminal-v0", GROUP_SIZE, tasks=[task], group_size=GROUP_SIZE, **options
    )


@pytest.fixture(scope="module")
def unpacked_image(tmp_path_factory):
    """In one folder. The cache's own trees may each hold only a difference."""
    folder = tmp_path_factory.mktemp("image")
    image = resolve(VmConfig(image="python", backend="namespace")).image
    with leasing() as lease:
        archive = b"".join(tar_chunks(files_of(store.hold(image, lease))))
    subprocess.run(["tar", "-xo", "-C", folder], input=archive, check=True)
    return folder


def bubblewrap_envs(repository, image):
    makers = [functools.partial(RepositoryEnv, image, repository, GRADING)] * GROUP_SIZE
    return closing(AsyncVectorEnv(makers, shared_memory=False, autoreset_mode="Disabled"))


def step(envs, command, expected="", reward=0):
    outputs, rewards, terminated, truncated, info = envs.step([command] * GROUP_SIZE)
    assert all(expected in output for output in outputs), outputs
    assert not info["exit_code"].any(), outputs
    assert not truncated.any(), info
    assert rewards.tolist() == [reward] * GROUP_SIZE
    assert terminated.tolist() == [command == "submit"] * GROUP_SIZE


@pytest.mark.parametrize("system", ["agentenv", "bubblewrap-async"])
def test_workload(benchmark, system, repository, unpacked_image, round_number):
    seconds = collections.Counter()

    def play():
        for phase, commands in PHASES.items():
            start = time.perf_counter()
            if phase == "reset":
                envs.reset()
            for command, expected in commands:
                step(envs, command, expected, reward=int(phase == "grading"))
            seconds[phase] += time.perf_counter() - start

    is_ours = system == "agentenv"
    with our_envs(repository) if is_ours else bubblewrap_envs(repository, unpacked_image) as envs:
        envs.reset(seed=0)
        if round_number == 1:  # The control: doing nothing earns nothing.
            step(envs, "submit", reward=0)
        settle(envs)
        cpu = time.process_time()
        benchmark.pedantic(play, rounds=GROUPS)
        seconds["trainer_cpu"] = time.process_time() - cpu
    benchmark.extra_info.update({name: total / GROUPS for name, total in seconds.items()})
