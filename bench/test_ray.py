"""The same steps through Ray, with one node on this host."""

import pytest

from bench.support import vector_env
from bench.test_steps import time_steps
from tests.support import has_only_loopback

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.skipif(not has_only_loopback(), reason="Ray runs under tools/loopback-only.")
def test_ls_steps_through_ray(benchmark):
    ray = pytest.importorskip("ray")
    try:
        with vector_env("ray", 64) as envs:
            time_steps(benchmark, envs, "ls /", batches=2, settle_seconds=2)
    finally:
        ray.shutdown()
