"""What a release has stored opens whole. Never change a sample: add one for a new version."""

import dataclasses
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import agentenv
from agentenv._core import ffi, lib
from agentenv._host.object_store import Folder
from agentenv._host.storage import sha256_of
from agentenv._host.userns.ids import choose_id_map
from agentenv.builder.options import BuildOptions
from agentenv.cli import main
from agentenv.evaluation.recorded_episode import locate_all
from agentenv.evaluation.trajectories import read_header, read_rows
from agentenv.images.cache import catalog, inventory, store
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.cache.layer_objects import take_layer
from agentenv.images.image import Image, Settings
from agentenv.images.sources import minimal_image
from agentenv.sandbox.resolution.images import find_image
from agentenv.sandbox.saving.store import Save
from agentenv.sandbox.snapshot import _digest
from tests.images.layers import assert_is_sound, minimal_tar
from tests.support import run_python

V1, V2 = Path(__file__).with_name("v1"), Path(__file__).with_name("v2")
V3 = Path(__file__).with_name("v3")
V2_FINAL = Path(__file__).with_name("v2-final")  # what 0f472ef writes, where V2 lacks it or differs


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


def test_a_recording_with_groups_and_reasons(tmp_path):
    rows = list(read_rows(V2 / "recording"))
    assert rows[0]["group"] == rows[1]["group"] != ""
    assert json.loads(rows[1]["tests"]) == {"runs": "passed", "agrees": "failed"}
    assert [step["exit_code"] for step in rows[1]["steps"]] == [-1, 3, 0]
    assert main(["replay", str(V2 / "recording"), "--tasks", str(V2 / "task")]) == 0
    assert main(["report", str(V2 / "recording"), "--out", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    assert all(each in page for each in ("group of 2", rows[1]["reward_reason"], ">checked<"))


def test_a_recording_with_calls_and_an_unfinished_episode(tmp_path):
    sample, flags = V3 / "recording", ["--tasks", str(V2 / "task")]
    [row], (_, (_, unfinished)) = read_rows(sample), locate_all(sample)
    calls = [call["call"] for step in row["steps"] for call in json.loads(step["calls"])]
    assert " ".join(calls) == "upload write exec spawn stdin stdin.close stdout wait close"
    assert (row["episode_id"], unfinished["episode_id"], unfinished["length"]) == ("a", "b", 1)
    for words in ([], ["--id", "b"]):
        assert main(["replay", str(sample), *flags, *words]) == 0
    assert main(["report", str(sample), "--out", str(tmp_path)]) == 0


def test_a_recording_of_format_1_is_continued(tmp_path):
    folder = shutil.copytree(V1 / "recording", tmp_path / "recording")
    header = read_header(folder)
    with agentenv.record(agentenv.make(header["env_id"], **header["options"]), folder) as env:
        env.reset(), env.sandbox.exec("submit $(ls)"), env.step("")
    assert [row["reward"] for row in read_rows(folder)] == [1, 0, 1]
    assert (read_header(folder), main(["replay", str(folder)])) == (header | {"format": 2}, 0)


def resume(sample, folder):
    """Each of its two problems gets a second attempt."""
    shutil.copytree(sample / "evaluation", folder)
    options = {"tasks": ["list-files"], "seeds": range(2), "attempts": 2}
    return agentenv.evaluate("solution", path=folder, **options)


@pytest.mark.parametrize("sample", [V1, V2], ids=["v1", "v2"])
def test_an_evaluation_resumes(sample, tmp_path):
    result = resume(sample, folder := tmp_path / "run")
    assert (result["resumed"], result["episodes"], result["pass_at"]) == (2, 4, {"1": 1, "2": 1})
    [old] = sample.glob("evaluation/episodes/*")
    assert (folder / "episodes" / old.name).read_bytes() == old.read_bytes()
    assert (main(["replay", str(folder)]), main(["report", str(folder)])) == (0, 0)
    assert (folder / "report.html").read_text().count("group of 2") == 2
    table = pd.concat(pd.read_json(file, lines=True) for file in folder.glob("episodes/*"))
    assert (table.reward.sum(), table.group.count()) == (4, 2 if sample == V1 else 4)


@pytest.mark.slow
def test_hugging_face_opens_a_folder_that_two_releases_wrote(tmp_path, monkeypatch):
    resume(V1, folder := tmp_path / "run")
    for sample in V2.glob("recording/episodes/*"):  # The first file has no tests, and this has.
        shutil.copy(sample, folder / "episodes" / "1.jsonl")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        monkeypatch.setenv(name, "1")
    code = f"""
        import datasets
        rows = datasets.load_dataset("json", data_files="{folder}/episodes/*")["train"]
        print([row["steps"][1]["exit_code"] for row in rows], rows.features["tests"].dtype)
    """
    assert run_python(code) == "[0, 0, 0, 3, None, None] string\n"


@pytest.mark.skipif(choose_id_map().count == 1, reason="The task has a user of its own.")
def test_an_evaluation_of_a_config_a_policy_and_a_task_in_yaml(tmp_path):
    folder = shutil.copytree(V2_FINAL, tmp_path / "sample", symlinks=True)
    config, header = folder / "config.yaml", folder / "evaluation/recording.json"
    header.write_text(header.read_text().replace("/tmp/sample", str(folder)))
    with agentenv.monitor(config):
        agentenv.evaluate("solution", config=config, seeds=[0], attempts=2, path=header.parent)
    old, new = (
        [row["tests"], *((step["observation"], round(step["reward"], 3)) for step in row["steps"])]
        for row in read_rows(header.parent)
    )
    assert new == old
    assert json.loads((folder / "agentenv.log").read_text())["logger"] == "agentenv.events"
    assert "severity: page" in (folder / "rules.yml").read_text()


@pytest.mark.parametrize("sample", [V1, V2_FINAL], ids=["v1", "v2-final"])
def test_a_recording_with_frames(sample, tmp_path):
    assert main(["report", str(sample / "frames"), "--out", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 3


def assert_is_the_samples_machine(snapshot):
    with agentenv.Sandbox(snapshot=snapshot) as box:
        assert box.run("echo $PWD $kept; greet; cat link; stat -c %a file").output == (
            "/app/é yes\nhello\ndata\n640\n"
        )
        assert box.exec(["cat", "é/link"]).stdout == b"data\n"


def rehash(folder):
    """Makes a snapshot's manifest vouch for files that a test has put in."""
    manifest = json.loads((folder / "snapshot.json").read_text())
    files = manifest["content"]["files"]
    files |= {name: sha256_of(folder / name) for name in files}
    manifest["sha256"] = _digest(manifest["content"])
    (folder / "snapshot.json").write_text(json.dumps(manifest))


def test_a_snapshot_of_version_1(tmp_path, own_cache):
    """To keep the sample small its image is a stand-in, so this host's takes its place."""
    assert agentenv.Snapshot.load(V1 / "snapshot").backend == "namespace"
    folder = shutil.copytree(V1 / "snapshot", tmp_path / "snapshot")
    minimal_tar(folder / "image")
    rehash(folder)
    assert_is_the_samples_machine(agentenv.Snapshot.load(folder))

    agentenv.Snapshot.load(folder).save(folder)
    assert_is_the_samples_machine(agentenv.Snapshot.load(folder))


def test_a_snapshot_of_version_2(own_cache):
    """To keep the sample small its layers have no programs, so this host's lie under them."""
    saved = agentenv.Snapshot.load(V2 / "snapshot")
    with leasing() as lease:
        image = store.hold(saved._spec.image, lease)
        assert_are_the_samples_files(image)
        image = Image.of(minimal_image().layers + image.layers, image.settings)
        saved._state.facts["layers"] = image.layers
        snapshot = agentenv.Snapshot(dataclasses.replace(saved._spec, image=image), saved._state)
    assert_is_the_samples_machine(snapshot)


@pytest.mark.filterwarnings("ignore:.*was saved under the host kernel")
def test_the_manifest_of_a_firecracker_snapshot(tmp_path):
    """Its files are too large to store. test_releases.py runs a whole one."""
    folder = shutil.copytree(V2_FINAL / "snapshot", tmp_path / "snapshot")
    content = json.loads((folder / "snapshot.json").read_text())["content"]
    for name in content["files"]:
        (folder / name).touch()
    rehash(folder)
    saved = agentenv.Snapshot.load(folder)
    assert (saved.backend, saved._spec.mem_size_mib) == ("firecracker", 256)
    assert list(saved._spec.image.layers) == content["layers"]
    assert saved._state.facts == content["facts"]


@pytest.fixture
def on_this_hosts_image(monkeypatch):
    """To keep the samples of saves small they lack their layer, so this host's takes its place."""
    with leasing():
        (ours,) = minimal_image().layers
    theirs, read = "fedb52c83f6d6e9379039a8470b3b77a40981e3f1c1006e6", Save._read_json
    monkeypatch.setattr(
        Save, "_read_json", lambda *a: json.loads(json.dumps(read(*a)).replace(theirs, ours))
    )


@pytest.mark.usefixtures("on_this_hosts_image")
def test_saved_episodes(tmp_path):
    """Env 0 has finished its second episode, whose start env 1 has yet to play."""
    task = shutil.copytree(V3 / "task", tmp_path / "task")
    with agentenv.make_vec("Terminal-v0", 2, tasks=task, group_size=2) as envs:
        shown, info = envs.load(V3 / "episodes")
        assert shown == ("3493019394\n", "é\n")
        assert [info[key].tolist() for key in ("done", "steps", "state", "lost_processes")] == [
            [True, False],
            [1, 3],
            [None, {"said": ["hello"]}],
            [(), ("sleep",)],
        ]
        assert envs.step(["", "submit $kept"])[1].tolist() == [0, 0.5]
        assert envs.step(["true", ""])[4]["seed"][1] == 1891481226
        assert envs.step(["true", "cat number"])[0][1] == "3493019394\n"


@pytest.mark.usefixtures("on_this_hosts_image")
def test_a_snapshot_as_it_is_saved_at_a_url():
    assert_is_the_samples_machine(agentenv.Snapshot.load(V3 / "snapshot-at-url"))


def test_layers_as_saves_and_the_remote_cache_store_them(own_cache):
    layers = json.loads((V2 / "snapshot/snapshot.json").read_text())["content"]["layers"]
    with leasing():
        for digest in layers:
            take_layer(Folder(V3), digest)
        assert_are_the_samples_files(Image.of(layers, Settings()))


def open_sample():
    image = find_image("sample", BuildOptions("namespace"))
    assert [(row.id, row.source) for row in inventory.listings()] == [
        (image.id, "registry.invalid/sample:1")
    ]
    assert (image.settings.variables, image.settings.workdir) == ({"A": "b"}, "/work")
    assert files_of(image).get("/note").read() == b"kept"
    return image


def assert_are_the_samples_files(image):
    files = files_of(image)
    assert sorted(files.get("/work").children) == ["hard", "new", "soft"]
    assert files.get("/work/hard") is files.get("/note")
    assert (files.get("/work/soft").read(), files.get("/work/new").uid) == (b"new", 7)


@pytest.mark.parametrize("first", [[], ["image", "prune"]], ids=["on use", "by pruning"])
def test_an_image_cache_of_version_1_is_migrated(own_cache, monkeypatch, first):
    shutil.copytree(V1 / "cache", own_cache)
    monkeypatch.delenv("AGENTENV_ALIASES")
    assert not (first and main(first))
    with leasing():
        image = open_sample()
    assert (V1 / "cache/images-1/images" / f"{image.id.removeprefix('sha256:')}.json").exists()
    assert (own_cache / "images-1").exists() == (not first)

    assert main(["image", "prune"]) == 0
    assert not (own_cache / "images-1").exists()
    with leasing():
        assert open_sample() == image


def test_an_image_cache_of_version_2(own_cache, monkeypatch):
    """Its lower layer is thin."""
    shutil.copytree(V2 / "cache", own_cache)
    monkeypatch.delenv("AGENTENV_ALIASES")
    with leasing():
        assert_are_the_samples_files(image := open_sample())
        assert find_image("registry.invalid/sample:1", BuildOptions("namespace")) == image
    assert_is_sound(own_cache)


def test_a_cache_with_build_steps_a_pin_and_shared_files(own_cache):
    """No build could run the sample's RUN, so a stand-in made its result."""
    shutil.copytree(V2_FINAL / "cache", own_cache, symlinks=True)
    assert len(catalog.irreplaceable_ids()) == 3  # One is pinned, and two lost their Dockerfile.
    with leasing():
        files = files_of(find_image(str(V2_FINAL / "build"), BuildOptions("namespace")))
        contents = {name: node.read() for name, node in files.get("/").children.items()}
    assert contents == {"shared": b"in both layers\n", "ran": b"by the release"}
    assert_is_sound(own_cache)


@pytest.mark.parametrize(
    "samples", [V1, V2, V2 / "e2b", V2_FINAL], ids=["v1", "v2", "e2b", "v2-final"]
)
def test_the_protocol_that_a_saved_guest_agent_speaks(samples):
    numbers = dict(line.split() for line in (samples / "wire.txt").read_text().splitlines())
    sizes = {name: ffi.sizeof(f"struct {name}") for name in numbers if name.islower()}
    assert {name: str(sizes.get(name) or getattr(lib, name)) for name in numbers} == numbers
