"""A Ray cluster whose nodes share nothing with the trainer but a network."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import descendants, eventually, has_only_loopback

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0"}
MEMORY = 100 << 20


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch):
    """Ray's own processes and files outlast a test."""
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")


class Nodes:
    def __init__(self, address, folder):
        self.address, self.folder, self.running, self.caches = address, folder, {}, {}
        self.private = folder / "trainer"  # No node sees what is in here.
        self.private.mkdir()

    def add(self):
        import ray

        def alive():
            return {node["NodeID"] for node in ray.nodes() if node["Alive"]}

        before, cache = alive(), self.folder / f"cache-{len(self.caches)}"
        first_port = 20000 + 1000 * len(self.caches)
        hide = ["sh", "-c", 'mount -t tmpfs none "$0" && "$@"', self.private]
        start = [
            Path(sys.executable).with_name("ray"),
            "start",
            "--block",
            f"--address={self.address}",
        ]
        start += ["--num-cpus=1", f"--object-store-memory={MEMORY}", "--node-ip-address=127.0.0.1"]
        start += [f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}"]
        process = subprocess.Popen(
            ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *hide, *start],
            env=os.environ | {"AGENTENV_HOME": str(cache)},
            stdout=subprocess.DEVNULL,
        )
        (node,) = eventually(lambda: alive() - before)
        self.running[node], self.caches[node] = process, cache
        return node

    def kill(self, node):
        """Its init, and with that all of its processes."""
        with self.running.pop(node) as process:
            os.kill(descendants(process.pid)[0], 9)


@pytest.fixture(scope="module")
def nodes():
    if not has_only_loopback():
        pytest.skip("Run this under tools/loopback-only, as root.")
    import ray

    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets
    head = ray.init(
        "local",
        num_cpus=0,
        include_dashboard=False,
        object_store_memory=MEMORY,
        _temp_dir=str(folder),
        _node_ip_address="127.0.0.1",
    )
    nodes = Nodes(head.address_info["gcs_address"], folder)
    try:
        nodes.add(), nodes.add()
        yield nodes
    finally:
        for node in list(nodes.running):
            nodes.kill(node)
        ray.shutdown()
        shutil.rmtree(folder)
