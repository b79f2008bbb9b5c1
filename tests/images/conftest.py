import itertools
import json

import pytest

from agentenv.cli import main
from tests.images.layers import minimal_tar, skopeo_copy, tar_of, write_layout
from tests.images.registries import LOGIN, Repository, running_registry


@pytest.fixture
def layout(own_cache, tmp_path):
    """An OCI layout that umoci made: `minimal`, a layer of files, and a layer that deletes some."""
    base = minimal_tar(tmp_path / "0.tar")
    first = tar_of(tmp_path / "1.tar", {"opt/gone": "x", "opt/old/a": "x", "opt/kept": "kept\n"})
    second = tar_of(
        tmp_path / "2.tar", {"opt/.wh.gone": "", "opt/old/b": "x", "opt/old/.wh..wh..opq": ""}
    )
    settings = "--config.env=WORD=hello", "--config.workingdir=/opt"
    return write_layout(tmp_path / "layout", [base, first, second], *settings)


@pytest.fixture
def push(tmp_path, closing):
    """Gives a registry's name for `minimal` with one more layer for each table of files."""
    repository = Repository(closing(running_registry(tmp_path)))
    base, tags = repository.add_layer(minimal_tar(tmp_path / "base.tar")), itertools.count()

    def push(*layers, **fields):
        archives = (tar_of(tmp_path / "layer.tar", files, **fields) for files in layers)
        return repository.add_image(next(tags), [base, *map(repository.add_layer, archives)])

    return push


@pytest.fixture
def serve(layout, tmp_path, monkeypatch, closing):
    """Starts a registry that holds the layout's image as test/app:v1, and gives its address."""
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "logins.json"))

    def serve(auth=None):
        address = closing(running_registry(tmp_path, auth))
        login = [f"--dest-creds={LOGIN}"] * bool(auth)
        target = f"docker://{address}/test/app:v1"
        skopeo_copy("--dest-tls-verify=false", *login, f"oci:{layout}:v1", target)
        return address

    return serve


@pytest.fixture
def image_command(capsys):
    def run(*words):
        assert main(["image", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run
