"""A careful user's env for tasks on a repository: bubblewrap on an unpacked image.

The image and the tests are read-only. `submit` runs the grading command in the episode's own shell,
which costs least. It has no limits, and no verifier that the policy cannot reach.
"""

import subprocess
from pathlib import Path
from typing import Any

from bench.baselines.bubblewrap import BubblewrapEnv


def has_overlays() -> bool:
    """Older versions of bubblewrap, such as Ubuntu 24.04's, lack them."""
    return "--tmp-overlay" in subprocess.check_output(["bwrap", "--help"], text=True)


class RepositoryEnv(BubblewrapEnv):
    """Each episode writes to an overlay of the repository in memory, or else to a copy there."""

    def __init__(self, image: Path, repository: Path, grading: str) -> None:
        mounts = []
        for path in image.iterdir():  # One by one, since the image has no /app to mount on.
            if path.is_symlink():
                mounts += ["--symlink", str(path.readlink()), f"/{path.name}"]
            elif path.name in ("usr", "etc"):
                mounts += ["--ro-bind", str(path), f"/{path.name}"]
        self._must_copy, self._grading = not has_overlays(), grading
        if self._must_copy:
            mounts += ["--ro-bind", str(repository), "/source", "--tmpfs", "/app"]
        else:
            mounts += ["--overlay-src", str(repository), "--tmp-overlay", "/app"]
        super().__init__([*mounts, "--ro-bind", str(repository / "tests"), "/app/tests"])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        first = super().reset(seed=seed)
        if self._must_copy:
            super().step("GLOBIGNORE=/source/tests; cp -a /source/* .; unset GLOBIGNORE")
        return first

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if action != "submit":
            return super().step(action)
        *_, graded = super().step(self._grading)
        return "", float(graded["exit_code"] == 0), True, False, {"exit_code": 0}
