"""A Ray cluster whose nodes share nothing with the trainer but a network.

Each node has its own cache, and its own PID and network namespaces. A bridge joins them to the
trainer, inside the namespace of tools/loopback-only, so nothing leads out.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import NODES_BRIDGE, descendants, eventually, has_only_loopback

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0"}

TRAINER_IP = "10.77.0.1"  # Nodes reach a test's servers here.

_MEMORY = 100 << 20
# With Ray's defaults, a silent node counts as alive for over a minute.
_HEALTH_CHECKS = {"health_check_period_ms": 500, "health_check_timeout_ms": 2000}

# It waits for its link, which can be made only once its namespace is there.
_BOOT = """
echo; read -r _
ip link set lo up && ip address add "$0/24" dev eth0 && ip link set eth0 up &&
mount -t tmpfs none "$1" && shift && "$@" >/dev/null
"""


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Nodes:
    """`running`, `caches` and `ips` are by Ray's id of each node."""

    def __init__(self, address, folder):
        self.address, self.folder = address, folder
        self.running, self.caches, self.ips, self._links = {}, {}, {}, {}
        self.namespaces = ExitStack()
        self.private = folder / "trainer"  # No node sees what is in here.
        self.private.mkdir()

    def add(self, **variables):
        """Returns its id. It has this process's environment, and the `variables`."""
        import ray

        number = len(self.caches)
        cache, link, ip = self.folder / f"cache-{number}", f"node{number}", f"10.77.0.{number + 2}"
        unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        start = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
        start += [f"--address={self.address}", f"--node-ip-address={ip}"]
        process = subprocess.Popen(
            [
                *unshare,
                "sh",
                "-c",
                _BOOT,
                ip,
                self.private,
                *start,
                f"--object-store-memory={_MEMORY}",
            ],
            env=os.environ | {"AGENTENV_HOME": str(cache)} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        with process.stdin, process.stdout:
            process.stdout.readline()
            self.namespaces.callback(os.close, os.open(f"/proc/{process.pid}/ns/net", os.O_RDONLY))
            _ip(f"link add {link} up master {NODES_BRIDGE} type veth peer eth0 netns {process.pid}")
        self.namespaces.callback(_ip, f"link delete {link}")  # The kernel would, but only later.
        (node,) = eventually(
            lambda: [each["NodeID"] for each in ray.nodes() if each["NodeManagerAddress"] == ip]
        )
        self.running[node], self.caches[node] = process, cache
        self.ips[node], self._links[node] = ip, link
        return node

    def cut(self, node):
        """It runs on, but no packet passes, so its peers hear nothing of it."""
        _ip(f"link set {self._links[node]} down")

    def kill(self, node):
        """Its init, and with that all of its processes. Its address then refuses connections."""
        with self.running.pop(node) as process:
            for init in descendants(process.pid)[:1]:  # One that was cut off ends by itself.
                os.kill(init, 9)


@contextmanager
def cluster(count):
    """Connects this process to a new cluster of `count` nodes, and gives its `Nodes`."""
    import ray

    assert has_only_loopback(), "Run this under tools/loopback-only, as root."
    with ExitStack() as undo:
        # Without an address of its own, a bridge takes that of a node, which may go.
        _ip(f"link add {NODES_BRIDGE} address 02:00:00:00:00:01 up type bridge")
        undo.callback(_ip, f"link delete {NODES_BRIDGE}")
        _ip(f"address add {TRAINER_IP}/24 dev {NODES_BRIDGE}")
        folder = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets
        undo.callback(shutil.rmtree, folder)
        head = ray.init(
            "local",
            num_cpus=0,
            include_dashboard=False,
            object_store_memory=_MEMORY,
            _temp_dir=str(folder),
            _node_ip_address=TRAINER_IP,
            _system_config=_HEALTH_CHECKS,
        )
        undo.callback(ray.shutdown)
        nodes = Nodes(head.address_info["gcs_address"], folder)
        undo.enter_context(nodes.namespaces)
        undo.callback(lambda: [nodes.kill(node) for node in list(nodes.running)])
        for _ in range(count):
            nodes.add()
        yield nodes
