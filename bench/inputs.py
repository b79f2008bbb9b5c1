"""Fetches and builds what some benchmarks need, before they lose the network.

python -m bench.inputs
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
CACHE = ROOT / ".cache/bench"

FIRST_RELEASE, SECOND_RELEASE = RELEASES = CACHE / "agentenv-2349243", CACHE / "agentenv-0f472ef"

_PACKAGE, _VERSION = "sqlparse", "0.5.3"
_SHA256 = "09f67787f56a0b16ecdbde1bfc7f5d9c3371ca683cfeaa8e6ff60b4807ec9272"
SDIST = CACHE / f"{_PACKAGE}-{_VERSION}.tar.gz"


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


def download_sdist(draft: Path) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(draft)]
    subprocess.run([*pip, "--no-binary", _PACKAGE, f"{_PACKAGE}=={_VERSION}"], check=True)
    if hashlib.sha256((draft / SDIST.name).read_bytes()).hexdigest() != _SHA256:
        raise SystemExit(f"{SDIST.name} does not have the expected SHA-256.")
    (draft / SDIST.name).rename(SDIST)


def main() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as draft:
        if not SDIST.exists():
            download_sdist(Path(draft))
        for release in RELEASES:
            if not release.exists() and git_has(release):
                build_release(release, Path(draft))


if __name__ == "__main__":
    main()
