"""Debian's docker-registry, on loopback."""

import gzip
import hashlib
import json
import os
import socket
import subprocess
import urllib.request
from contextlib import contextmanager

from agentenv.images.oci import ARCHITECTURE
from tests.support import eventually, free_port, program

LOGIN = "reader:sésame"


@contextmanager
def running_registry(folder, auth=None):
    """Gives its address. Its blobs are in `folder`/storage."""
    port = free_port()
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


def _describe(data, kind):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(data)}


class Repository:
    """Pushes images of given layers, much more quickly than a program for each would."""

    def __init__(self, address):
        self.name, self._url = f"{address}/test/images", f"http://{address}/v2/test/images"

    def _ask(self, method, url, data=None, kind="application/octet-stream"):
        request = urllib.request.Request(url, data, {"Content-Type": kind}, method=method)
        with urllib.request.urlopen(request) as response:
            return response.headers

    def _upload(self, data, kind):
        blob = _describe(data, kind)
        upload = self._ask("POST", f"{self._url}/blobs/uploads/")["Location"]
        self._ask("PUT", f"{upload}&digest={blob['digest']}", data)
        return blob

    def add_layer(self, archive):
        plain = archive.read_bytes()
        blob = self._upload(gzip.compress(plain, 1), "layer.v1.tar+gzip")
        return blob, _describe(plain, "")["digest"]

    def add_image(self, tag, layers, settings=None):
        """Of what `add_layer` gave. Returns its reference."""
        root = {"type": "layers", "diff_ids": [diff_id for _, diff_id in layers]}
        config = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": root}
        config |= {"config": settings} if settings else {}
        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self._upload(json.dumps(config).encode(), "config.v1+json"),
            "layers": [blob for blob, _ in layers],
        }
        data = json.dumps(manifest).encode()
        self._ask("PUT", f"{self._url}/manifests/{tag}", data, manifest["mediaType"])
        return f"{self.name}:{tag}"
