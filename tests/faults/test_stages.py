"""Each stage of a start, a build and a save fails in turn. Nothing leaks, and a new run works."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from agentenv.images.firecracker.downloads import installed_kernel
from tests.support import reap_orphans

ROOT = Path(__file__).parents[2]
DOCKERFILE = "FROM agentenv/minimal\nCOPY Dockerfile /\nRUN echo whole >/mark\n"


@pytest.fixture
def disk(tmp_path, backend):
    """A small one, for the cache and for temporary files."""
    (folder := tmp_path / "disk").mkdir()
    size = "600m" if backend == "firecracker" else "100m"  # Filling it takes most of the time.
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", folder], check=True)
    (folder / "tmp").mkdir()
    if installed_kernel().exists():
        (folder / "home").mkdir()
        (folder / "home/kernel").symlink_to(installed_kernel().parent)
    yield folder
    subprocess.run(["umount", folder], check=True)


@pytest.mark.skipif(os.geteuid(), reason="Mounting a small disk needs root.")
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("namespace", marks=pytest.mark.slow),
        pytest.param("firecracker", marks=[pytest.mark.firecracker, pytest.mark.heavy]),
    ],
)
@pytest.mark.parametrize("fault", ["kill", pytest.param("full disk", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("job", ["start", "build", "save"])
def test_a_fault_at_each_stage(tmp_path, disk, job, fault, backend):
    """Each run starts from what the last one left."""
    (tmp_path / "job").mkdir()
    (tmp_path / "job/Dockerfile").write_text(DOCKERFILE)
    (seen := tmp_path / "job/.seen").touch()
    (tmp_path / "job/.dockerignore").write_text(".seen")
    variables = os.environ | {"AGENTENV_HOME": f"{disk}/home", "TMPDIR": f"{disk}/tmp"}

    def run(job, fault):
        argv = [sys.executable, "-m", "tests.faults.victim", job, fault, backend, disk, seen]
        done = subprocess.run(argv, cwd=ROOT, env=variables, capture_output=True, text=True)
        reap_orphans()
        (disk / "filler").unlink(missing_ok=True)
        return done

    if job != "start":
        assert run("start", "none").returncode == 0
    for stages in itertools.count():
        done = run(job, fault)
        if len(seen.read_text().splitlines()) == stages:
            break
        if fault == "kill":
            assert done.returncode == -signal.SIGKILL, done.stderr
        else:
            assert done.returncode == 0 or "No space left" in done.stdout, done.stdout + done.stderr

    assert (done.returncode, done.stderr, stages > 2) == (0, "", True)
    assert [*disk.rglob("agentenv-tmp-*"), *disk.rglob("*.draft"), *disk.glob("tmp/*")] == []
