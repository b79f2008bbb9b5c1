"""Plays each of many task images once, in random order, from a registry and through a small cache.

python -m bench.many_images BACKEND COUNT [MIB OF FILLER IN THE BASE] [LIMIT]
"""

import hashlib
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import agentenv
from agentenv._host.storage import cache_directory
from agentenv._host.userns.files import remove_guest_files
from agentenv.builder.options import BuildOptions
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.formats.archives import tar_chunks
from agentenv.sandbox.resolution.images import find_image
from bench.soak import TIMEOUT, usage
from tests.images.layers import tar_of
from tests.images.registries import Repository, running_registry

ENVS, ENVIRONMENTS, FILE_BYTES = 8, 10, 128 << 10
ENVIRONMENT_MIB, TASK_MIB = 16, 8

# It is right only with every byte of this task's layer, the environment's, and the policy's edit.
VERIFY = """cd /repo; test "$(cat /env/name * | md5sum)" = "{digest}  -" && test -e /tmp/edited"""


def random_files(folder: str, mib: int) -> dict[str, bytes]:
    """Each compresses to a quarter, as programs do."""
    count = (mib << 20) // FILE_BYTES
    return {f"{folder}/{n:05}": os.urandom(FILE_BYTES // 4).ljust(FILE_BYTES) for n in range(count)}


def publish(address: str, folder: Path, count: int, filler_mib: int) -> list[agentenv.Task]:
    """As SWE-bench's are built: a base, one of a few environments, and a repository."""
    repository, archive = Repository(address), folder / "layer.tar"
    with leasing(), archive.open("wb") as file:
        file.writelines(tar_chunks(files_of(find_image("python", BuildOptions("namespace")))))
    base = [repository.add_layer(archive)]
    base.append(repository.add_layer(tar_of(archive, random_files("filler", filler_mib))))
    environments = [
        repository.add_layer(
            tar_of(archive, random_files("env", ENVIRONMENT_MIB) | {"env/name": str(n)})
        )
        for n in range(ENVIRONMENTS)
    ]
    tasks = []
    for number in range(count):
        files, environment = random_files("repo", TASK_MIB), number % ENVIRONMENTS
        layers = [*base, environments[environment], repository.add_layer(tar_of(archive, files))]
        digest = hashlib.md5(b"".join([b"%d" % environment, *files.values()])).hexdigest()
        image, verify = repository.add_image(number, layers), VERIFY.format(digest=digest)
        tasks.append(agentenv.Task("", image=image, verify=verify))
    archive.unlink()
    return tasks


def play(envs, tasks: list[agentenv.Task], control: agentenv.Task) -> dict[str, list[float]]:
    """Returns how long resets took. Env 0 plays `control`, whose image is ready, over and over."""
    waiting, began, rewards = list(tasks), {}, {}
    seconds: dict[str, list[float]] = {"new": [], "ready": []}

    def start(row: int) -> None:
        began[row] = time.monotonic()
        envs.async_reset([row], options={"task": waiting.pop() if row else control})

    for row in range(min(ENVS, len(tasks) + 1)):
        start(row)
    while began or rewards:
        _, earned, terminated, _, info = envs.recv(timeout=4 * TIMEOUT)
        assert len(earned), "Nothing came: this is a hang."
        for at, row in enumerate(info["env_id"].tolist()):
            if row in began:
                seconds["new" if row else "ready"].append(time.monotonic() - began.pop(row))
                rewards[row] = random.randrange(2)
                envs.send([f"{'touch /tmp/edited;' * rewards[row]} submit"], [row])
                continue
            assert (earned[at], terminated[at]) == (rewards.pop(row), True), info
            if row and waiting:
                start(row)
                if 0 not in began | rewards:
                    start(0)
    return seconds


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:,.0f} ms (at most {max(seconds) * 1e3:,.0f})"


def main(backend: str, count: int, filler_mib: int = 800, limit: str = "2G") -> None:
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp())
        stack.callback(remove_guest_files, folder)
        address = stack.enter_context(running_registry(folder))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as other:  # for its memory
            control, *tasks = other.submit(publish, address, folder, count + 1, filler_mib).result()
        random.shuffle(tasks)

        (home := folder / "cache").mkdir()
        (home / "kernel").symlink_to(cache_directory() / "kernel")
        os.environ.update(AGENTENV_HOME=str(home), AGENTENV_CACHE_LIMIT=limit)
        tempfile.tempdir = str(cache_directory("temporary"))
        options = {"backend": backend, "autoreset_mode": "Disabled", "step_timeout": TIMEOUT}
        envs = stack.enter_context(
            agentenv.make_vec("Terminal-v0", ENVS, tasks=[control], **options)
        )
        start = time.monotonic()
        print(f"The base and one image: {spread(play(envs, [], control)['ready'])}")

        samples, tenth = [], count // 10
        for done in range(tenth, count + 1, tenth):
            seconds = play(envs, tasks[done - tenth : done], control)
            samples.append(usage(tempfile.tempdir))
            figures = ", ".join(f"{name} {value:,.0f}" for name, value in samples[-1].items())
            print(
                f"{done:>5,} images in {time.monotonic() - start:.0f} s: {figures}; a reset to a"
                f" new image {spread(seconds['new'])}, to a ready one {spread(seconds['ready'])}",
                flush=True,
            )
    for name in ("trainer MiB", "descriptors", "processes", "disk MiB"):
        early, late = (max(sample[name] for sample in part) for part in (samples[:4], samples[-4:]))
        assert late <= early * 1.1, f"{name} grew"


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:4]), *sys.argv[4:])
