"""Fetches and builds what some benchmarks need, before they lose the network.

python -m bench.inputs [--releases]
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
CACHE = ROOT / ".cache/bench"

FIRST_RELEASE, SECOND_RELEASE = RELEASES = CACHE / "agentenv-2349243", CACHE / "agentenv-0f472ef"

CODING, DOCKER = CACHE / "coding", CACHE / "docker"

SERVERS, APP = ROOT / "tests/tasks/services/shop/servers.toml", ROOT / "bench/services/app.toml"

_SYMPY = "sympy==1.11.1"
_SYMPY_SHA256 = "e32380dce63cb7c0108ed525570092fd45168bdae2faa17e528221ef72e88658"
_CONDA_PREFIXES = {
    "conda": ("/opt/miniconda3", "conda python=3.11"),
    "environment": (
        "/opt/miniconda3/envs/testbed",
        "python=3.9 pip<25 setuptools<76 mpmath numpy scipy",
    ),
}


def commit_of(release: Path) -> str:
    return release.name.removeprefix("agentenv-")


def git_has(release: Path) -> bool:
    command = ["git", "-C", str(ROOT), "cat-file", "-e", f"{commit_of(release)}^{{commit}}"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def build_release(release: Path, draft: Path) -> None:
    archive, tree = draft / "tree.tar", draft / "tree"
    tree.mkdir()
    subprocess.run(["git", "-C", ROOT, "archive", "-o", archive, commit_of(release)], check=True)
    subprocess.run(["tar", "-xf", archive, "-C", tree], check=True)
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=tree, check=True)
    tree.rename(release)


def gather_coding_context(draft: Path) -> None:
    """For bench/coding/Dockerfile."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(draft)]
    subprocess.run([*pip, "--no-binary", "sympy", _SYMPY], check=True)
    if (
        hashlib.sha256((sdist := next(draft.glob("sympy-*"))).read_bytes()).hexdigest()
        != _SYMPY_SHA256
    ):
        raise SystemExit(f"{sdist.name} does not have the expected SHA-256.")
    (sources := draft / "context/sympy").mkdir(parents=True)
    subprocess.run(["tar", "-xof", sdist, "--strip-components=1", "-C", sources], check=True)
    for name, (prefix, packages) in _CONDA_PREFIXES.items():
        create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        places = ["--prefix", str(sources.with_name(name)), "--relocate-prefix", prefix]
        subprocess.run([*create, *places, *packages.split()], check=True)
    shutil.copy(ROOT / "bench/coding/Dockerfile", sources.parent)
    sources.parent.rename(CODING)


def unpack_docker(draft: Path) -> None:
    """Installing the packages would start their daemons. Debian 13 has the client apart."""
    subprocess.run(
        ["apt-get", "download", "docker.io", "containerd", "runc"], cwd=draft, check=True
    )
    subprocess.run(
        ["apt-get", "download", "docker-cli"], cwd=draft, capture_output=True, check=False
    )
    for package in draft.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, draft / "docker"], check=True)
    (draft / "docker").rename(DOCKER)


def main() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as draft:
        if "--releases" not in sys.argv:
            if not CODING.exists() and shutil.which("micromamba"):
                gather_coding_context(Path(draft))
            if not DOCKER.exists() and shutil.which("dpkg"):
                unpack_docker(Path(draft))
            for recipe in (SERVERS, APP):
                build = "image", "build", recipe, "--backend", "namespace"
                subprocess.run([sys.executable, "-m", "agentenv", *build], check=True)
        for release in RELEASES:
            if not release.exists() and git_has(release):
                build_release(release, Path(draft))


if __name__ == "__main__":
    main()
