"""Debian's docker-registry, on loopback."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager

from tests.support import eventually, program

LOGIN = "reader:sésame"


@contextmanager
def running_registry(folder, auth=None):
    """Gives its address. Its blobs are in `folder`/storage."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    (path := folder / "registry.yml").write_text(
        json.dumps(settings | ({"auth": auth} if auth else {}))
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = {"PATH": os.environ["PATH"], "OTEL_TRACES_EXPORTER": "none"}

    def listens():
        assert process.poll() is None
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", port))

    command = [program("docker-registry"), "serve", path]
    with subprocess.Popen(command, env=environment, **quiet) as process:
        try:
            eventually(listens)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()
