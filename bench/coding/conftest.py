import os
from contextlib import closing

import pytest

from bench import inputs
from bench.coding.registry import served_task
from bench.coding.systems import Docker
from tests.support import has_only_loopback


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    if not inputs.CODING.exists():
        pytest.skip("`python -m bench.inputs` needs micromamba, to get conda.")
    with served_task(tmp_path_factory.mktemp("registry")) as task:
        yield task


@pytest.fixture(scope="session")
def docker(task):
    if os.geteuid() or not (has_only_loopback() and inputs.DOCKER.exists()):
        pytest.skip("Docker needs root, tools/loopback-only and `python -m bench.inputs`.")
    with closing(Docker()) as docker:
        docker("pull", task.image)
        yield docker
