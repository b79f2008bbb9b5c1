"""What a release has stored opens whole. Never change a sample: add one for a new version."""

import dataclasses
import shutil
from pathlib import Path

import pytest

import agentenv
from agentenv._core import ffi, lib
from agentenv._storage import path_of
from agentenv.backends.base import State
from agentenv.builder.options import BuildOptions
from agentenv.cli import main
from agentenv.evaluation.trajectories import read_rows
from agentenv.images import store
from agentenv.images.archives import read_tar
from agentenv.images.sources import minimal_image
from agentenv.resolution.images import find_image

V1 = Path(__file__).with_name("v1")


@pytest.fixture(autouse=True)
def on_namespace(monkeypatch, nothing_is_left):
    monkeypatch.setenv("AGENTENV_BACKEND", "namespace")


def test_a_task_file():
    (task,) = agentenv.load_tasks(V1 / "task")
    with agentenv.make("Terminal-v0", tasks=[task]) as env:
        assert env.reset(seed=7)[0] == "Add the numbers.\nThere are two."
        _, reward, _, _, info = env.step(task.solution)
    assert (reward, info["reward_parts"], task.tags) == (0.875, {"sum": 1, "tidy": 1}, ("sample",))


def test_a_recording_replays_and_is_reported(tmp_path):
    folder = shutil.copytree(V1 / "recording", tmp_path / "recording")
    episodes = [(e["task"], e["seed"], e["reward"], e["length"]) for e in read_rows(folder)]
    assert episodes == [("list-files", 0, 1, 2), ("list-files", 1, 0, 2)]
    assert [(row["name"], row["value"]) for row in read_rows(folder, "scalars")] == [("loss", 0.5)]
    assert (main(["replay", str(folder)]), main(["report", str(folder)])) == (0, 0)


def test_a_recording_with_frames(tmp_path):
    assert main(["report", str(V1 / "frames"), "--out", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 3


def test_a_snapshot():
    """To keep the sample small its image is a stand-in, so this host's takes its place."""
    saved, image = agentenv.Snapshot.load(V1 / "snapshot"), minimal_image()
    paths = {name: path_of(file) for name, file in saved._state.files.items()} | {
        "image": image.source
    }
    state = State({name: path.open("rb") for name, path in paths.items()}, saved._state.facts)
    snapshot = agentenv.Snapshot(dataclasses.replace(saved._spec, image=image), state)
    with agentenv.Sandbox(snapshot=snapshot) as box:
        assert box.run("echo $PWD $kept; greet; cat link; stat -c %a file").output == (
            "/app/é yes\nhello\ndata\n640\n"
        )


def test_the_image_cache_and_its_aliases(own_cache, monkeypatch):
    shutil.copytree(V1 / "cache", own_cache)
    monkeypatch.delenv("AGENTENV_ALIASES")
    image = find_image("sample", BuildOptions("namespace"))
    assert [listing.source for listing in store.listings()] == ["registry.invalid/sample:1"]
    assert (image.settings.variables, image.settings.workdir) == ({"A": "b"}, "/work")
    assert read_tar(image.source).get("/note").read() == b"kept"


def test_the_protocol_that_a_saved_guest_agent_speaks():
    numbers = dict(line.split() for line in (V1 / "wire.txt").read_text().splitlines())
    sizes = {name: ffi.sizeof(f"struct {name}") for name in numbers if name.islower()}
    assert {name: str(sizes.get(name) or getattr(lib, name)) for name in numbers} == numbers
