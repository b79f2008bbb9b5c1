"""Whole episodes of the built-in tasks, in this tree and in the first release."""

import os
import subprocess
import sys

import pytest

from agentenv._host.userns.files import remove_guest_files
from agentenv._host.userns.ids import choose_id_map
from bench import inputs

ENVS, BATCHES = 16, 15


@pytest.fixture(scope="module")
def plays():
    """The tasks and seeds of each run, which must all be the same."""
    return set()


@pytest.fixture
def own_cache(tmp_path):
    """So that neither release finds what the other made."""
    yield tmp_path / "cache"
    remove_guest_files(tmp_path / "cache", choose_id_map())


@pytest.mark.parametrize("release", ["this", "first"])
def test_builtin_episodes(benchmark, release, plays, own_cache):
    tree = inputs.ROOT if release == "this" else inputs.FIRST_RELEASE
    if not tree.exists():
        if not inputs.git_has(tree):
            pytest.skip("This clone lacks the first release's commit.")
        pytest.skip("`python -m bench.inputs` has not built the first release.")

    def play():
        print(file=player.stdin, flush=True)
        plays.add(player.stdout.readline())

    script = inputs.ROOT / "bench/play_builtin.py"
    with subprocess.Popen(
        [sys.executable, "-P", script, tree, str(ENVS), str(BATCHES)],
        env=os.environ | {"PYTHONPATH": str(tree), "AGENTENV_HOME": str(own_cache)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as player:
        assert player.stdout.readline() == "warm\n"
        benchmark.pedantic(play)
    assert (player.returncode, len(plays)) == (0, 1)
    benchmark.extra_info["count"] = ENVS * BATCHES
