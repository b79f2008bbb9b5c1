import shutil
from contextlib import suppress

import pytest

import agentenv
from agentenv.backends.firecracker.host import find_firecracker, find_kernel, require_kvm
from bench.support import EMULATED


def pytest_runtest_setup(item):
    if item.get_closest_marker("firecracker"):
        try:
            require_kvm(), find_firecracker(), find_kernel(None)
        except agentenv.HostError as error:
            pytest.skip(str(error))
    elif "bubblewrap" in item.name and not shutil.which("bwrap"):
        pytest.skip("This baseline needs bubblewrap.")


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["emulated"] = EMULATED
    with suppress(agentenv.HostError):
        machine_info["firecracker"] = find_firecracker().release


@pytest.fixture(params=["namespace", pytest.param("firecracker", marks=pytest.mark.firecracker)])
def backend(request):
    return request.param
