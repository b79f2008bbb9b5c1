"""Other images, read-only, at paths of a machine."""

import pytest

import agentenv
from agentenv import Task
from tests.support import write_files

on_namespace = pytest.mark.parametrize("backend", ["namespace"])


@pytest.fixture
def toolkit(tmp_path):
    """An image of two layers, with no system in it."""
    files = {
        "Dockerfile": "FROM scratch\nCOPY --chmod=755 greet /bin/\nCOPY word /\n",
        "greet": '#!/bin/sh\ncat "${0%/*}/../word"\n',
        "word": "hello\n",
    }
    return write_files(tmp_path / "toolkit", files)


@pytest.mark.slow_when_emulated
def test_a_mount_is_read_only_and_goes_into_forks_and_saved_snapshots(
    backend, toolkit, closing, tmp_path
):
    mounts = {"/opt/agent": toolkit, "/opt/again/": toolkit, "/mnt": "minimal"}
    box = closing(agentenv.Sandbox(backend=backend, mounts=mounts))
    look = "/opt/agent/bin/greet; ls /opt/again /mnt/usr/bin/cat; cat /opt/own"
    changes = box.run("echo own >/opt/own; touch /opt/agent/x; rm /opt/agent/word; mv /opt /o")
    assert [line.split(": ")[-1] for line in changes.output.splitlines()] == [
        *["Read-only file system"] * 2,
        "Device or resource busy",
    ]
    expected = "hello\n/mnt/usr/bin/cat\n\n/opt/again:\nbin\nword\nown\n"
    box.snapshot().save(tmp_path / "saved")
    loaded = closing(agentenv.Sandbox(snapshot=agentenv.Snapshot.load(tmp_path / "saved")))
    assert [each.run(look).output for each in (box, closing(box.fork()[0]), loaded)] == [
        expected
    ] * 3
    box.reset()
    assert box.run("ls /opt; /opt/agent/bin/greet").output == "again\nagent\nhello\n"


@on_namespace
def test_a_saved_snapshot_holds_its_mounts_layers(backend, toolkit, tmp_path, request):
    with agentenv.Sandbox(backend=backend, mounts={"/opt/agent": toolkit}) as box:
        box.snapshot().save(tmp_path / "saved")
    request.getfixturevalue("own_cache")
    with agentenv.Sandbox(snapshot=agentenv.Snapshot.load(tmp_path / "saved")) as box:
        assert box.run("/opt/agent/bin/greet").output == "hello\n"


@on_namespace
def test_an_env_gives_its_mounts_to_every_task_and_its_verifier(make_envs, toolkit, tmp_path):
    write_files(tmp_path, {"vm.toml": "[mounts]\n'/opt/agent' = './toolkit'\n"})
    verify = 'test "$(/opt/agent/bin/greet)" = "$(cat said)"'
    tasks = [Task("", setup="touch /usr/bin/new", verify=verify, limits={"mem_size_mib": 200})]
    envs = make_envs(2, tasks=tasks, vm_config=tmp_path / "vm.toml", group_size=2)
    for _ in range(3):  # Later ones are recycled machines.
        envs.reset()
        assert [*envs.step(["/opt/agent/bin/greet >said; submit", "submit"])[1]] == [1, 0]


@pytest.mark.parametrize(
    ("mounts", "message"),
    [
        (["/opt"], "mounts must be a table"),
        ({"opt": "minimal"}, "must be absolute"),
        ({"/": "minimal"}, "neither / nor"),
        ({"/opt/../proc/x": "minimal"}, "neither / nor"),
        ({"/a": "minimal", "/a/b": "minimal"}, "another path at or below '/a'"),
        ({"/a": 3}, r"mounts\['/a'\] must be a str"),
        ({f"/{n}": "minimal" for n in range(9)}, "more than 8"),
        ({"/etc/passwd": "minimal"}, "could not mount an image at /etc/passwd"),
    ],
)
def test_bad_mounts_are_refused(mounts, message):
    with pytest.raises(agentenv.AgentEnvError, match=message):
        agentenv.Sandbox(backend="namespace", mounts=mounts)


@on_namespace
def test_an_env_reads_a_mount_once_for_all_its_images(make_env, toolkit, tmp_path):
    env = make_env(mounts={"/opt/agent": toolkit}, warm_spares=False)
    (toolkit / "word").write_text("changed\n")
    own = write_files(tmp_path / "own", {"Dockerfile": "FROM agentenv/minimal\nWORKDIR /own\n"})
    env.reset(options={"task": Task("", image=own)})
    assert env.step("pwd; /opt/agent/bin/greet")[0] == "/own\nhello\n"
