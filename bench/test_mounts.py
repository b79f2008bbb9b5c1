"""An agent's toolkit in a new machine on `namespace`: mounted, or uploaded."""

import pytest

import agentenv
from agentenv.builder.options import BuildOptions
from agentenv.sandbox.resolution.images import find_image
from bench.inputs import ROOT
from bench.support import time_starts

TOOLKIT, PATH = ROOT / ".cache/agent-toolkit", "/opt/agent"

AGENT = f"{PATH}/bin/node {PATH}/qwen/node_modules/.bin/qwen --version"


def start(stack, how, image, command):
    """With no disk, its own files are in memory, so an upload waits for no device."""
    mounts = {PATH: image} if how == "mount" else None
    box = agentenv.Sandbox(backend="namespace", mem_size_mib="3G", mounts=mounts)
    stack.enter_context(box)
    if how == "upload":
        box.upload(TOOLKIT, PATH)
    assert (done := box.run(command, 120)).exit_code == 0, done.output
    return box


@pytest.fixture
def image():
    """Its id, since a folder's name has each new sandbox look through it for changes."""
    if not TOOLKIT.exists():
        pytest.skip("This needs `make .cache/agent-toolkit`.")
    return find_image(str(TOOLKIT), BuildOptions("namespace")).id


@pytest.mark.parametrize("how", ["mount", "upload"])
def test_machine_with_an_agent(benchmark, image, how):
    held = []

    def start_and_measure(stack):
        box = start(stack, how, image, AGENT)
        stack.callback(
            lambda: held.append(int(box.run("df -B1 --output=used /").output.split()[1]))
        )

    time_starts(benchmark, start_and_measure, 3, "namespace")
    benchmark.extra_info["own_files"] = max(held)


@pytest.mark.parametrize("how", ["mount", "none"])
def test_machine_beside_a_toolkit(benchmark, image, how):
    command = f"test {'!' * (how == 'none')} -x {PATH}/bin/node"
    time_starts(benchmark, lambda stack: start(stack, how, image, command), 34, "namespace")
