"""Snapshots, forks, resets and pauses."""

import json
import shutil
import subprocess
import time

import pytest

import agentenv
from agentenv._host.storage import memory_file
from agentenv.images.cache.folders import layer_folder
from agentenv.machines.base import State
from agentenv.machines.firecracker.diff_base import DiffBase
from tests.images.layers import digest_of
from tests.support import AMPLE, descendants, eventually, is_running

CHANGES = r"""
cd /tmp; export outer=1; declare -a list=(a 'b c'); text=$'two\nlines \xff'; unset HOME
greet() { echo hi; }; alias g=greet; shopt -s extglob; set -o pipefail; set -- one two; umask 027
mkdir -p 'a b/c'; echo data >'a b/c/f'; ln 'a b/c/f' hard; ln -s hard soft; mkfifo pipe
chmod 4751 hard; chown 7:8 pipe; touch -d 2001-02-03 'a b'; echo shared >/dev/shm/s
truncate -s 1G sparse; echo end >>sparse; head -c 3M /dev/urandom >random
rm /usr/bin/tac; rm -r /var; echo more >>/etc/hosts; rm /usr/bin/tr; echo new >/usr/bin/tr
(exit 9)
"""
DESCRIBE = r"""
echo $? $PWD $outer "${list[1]}" "${text@Q}" "[$HOME]" "$@"; g; shopt extglob
echo $SHELLOPTS; umask
find . /dev/shm/* -mindepth 1 -printf '%p %y %m %U:%G %n %l %T@\n' | sort
md5sum random; stat -c %s sparse; tail -c 4 sparse; cat hard /dev/shm/s /usr/bin/tr
grep -v agentenv- /etc/hosts
ls /usr/bin/tac /var
"""


@pytest.mark.slow_when_emulated
def test_a_fork_is_the_same_machine_and_then_its_own(box, closing):
    box.run(CHANGES)
    first, second = map(closing, box.fork(2))
    expected = box.run(DESCRIBE).output
    assert expected.startswith("9 /tmp 1 b c")
    assert first.run(DESCRIBE).output == expected

    first.run("echo first >hard; outer=2")
    assert second.run(DESCRIBE).output == expected
    assert box.run("cat hard").output == "data\n"
    first.reset()
    assert first.run(DESCRIBE).output == expected


def test_clones_differ_in_randomness_and_know_the_time(box, closing):
    earliest = [time.time()]
    snapshot = box.snapshot()
    time.sleep(2)
    earliest += [time.time()] * 3
    clones = [box, *(closing(agentenv.Sandbox(snapshot=snapshot)) for _ in range(3))]
    samples = []
    for clone, started in zip(clones, earliest, strict=True):
        draw = "echo $RANDOM$RANDOM $HOSTNAME $(uname -n)-; od -An -N8 -tx8 /dev/urandom"
        samples += clone.run(draw).output.split()
        guest_time = float(clone.run("echo $EPOCHREALTIME").output)
        assert started < guest_time < time.time() + 1
    assert len(set(samples)) == 4 * len(clones)


@pytest.mark.slow_when_emulated
def test_siblings_each_read_their_own_and_the_image_is_unchanged(backend, closing):
    siblings = [closing(agentenv.Sandbox(backend=backend)) for _ in range(2)]
    for number, sibling in enumerate(siblings):
        sibling.run(f"echo {number} >/etc/hosts; sync")
        if backend == "firecracker":  # On namespace, the caches are the host's.
            assert not sibling.run("echo 3 >/proc/sys/vm/drop_caches", trusted=True).exit_code
    assert [sibling.run("cat /etc/hosts").output for sibling in siblings] == ["0\n", "1\n"]
    siblings[0].reset()
    assert "localhost" in siblings[0].run("cat /etc/hosts").output
    (digest,) = siblings[0]._machine.image.layers
    assert digest_of(layer_folder(digest)) == digest


def test_processes_are_carried_or_refused(box, closing):
    box.run("sleep 999 & sleeper=$!; until [ $(cat /proc/$!/comm) = sleep ]; do :; done")
    if box.backend == "namespace":
        with pytest.raises(agentenv.SnapshotError, match=r'sleep.*processes="drop"'):
            box.fork()
    child = closing(box.fork(processes="drop")[0])
    running = "grep -qs sleep /proc/$sleeper/comm"
    assert (child.run(running).exit_code == 0) == (box.backend == "firecracker")
    assert box.run(running).exit_code == 0
    assert "State:\tS" in box.run("cat /proc/$sleeper/status").output


@pytest.mark.slow
def test_a_fork_amid_heavy_output_and_writes_has_whole_files(box, closing):
    box.run("head -c 2M /dev/urandom >source; cp source whole; yes & ")
    box.run("while :; do cp source part; mv part whole; done &")
    for machine in [*map(closing, box.fork(2, processes="drop")), box]:
        machine.run("kill $(jobs -p) 2>&-; wait", AMPLE)
        assert machine.run('test "$(md5sum <source)" = "$(md5sum <whole)"').exit_code == 0


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_children_and_saved_snapshots_outlive_their_parent(backend, closing, tmp_path, monkeypatch):
    with agentenv.Sandbox(backend=backend) as parent:
        parent.run("echo kept >file; word=too")
        child = closing(parent.fork()[0])
        parent.snapshot().save(tmp_path / "a folder" / "saved")
    child.reset()
    grandchild = closing(child.fork()[0])
    assert grandchild.run("cat file; echo $word").output == "kept\ntoo\n"

    # Nor does it need the cache, or even its own folder once it is loaded.
    monkeypatch.setenv("AGENTENV_HOME", str(tmp_path / "empty"))
    snapshot = agentenv.Snapshot.load(tmp_path / "a folder" / "saved")
    shutil.rmtree(tmp_path / "a folder")
    restored = closing(agentenv.Sandbox(snapshot=snapshot))
    assert (restored.backend, snapshot.backend) == (backend, backend)
    assert restored.run("cat file; echo $word").output == "kept\ntoo\n"


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_damaged_snapshot_is_refused_by_name(box, tmp_path):
    box.snapshot().save(tmp_path / "saved")
    box.close()

    def refused(reason):
        with pytest.raises(agentenv.SnapshotError, match=reason):
            agentenv.Sandbox(snapshot_path=tmp_path / "saved")
        assert not descendants()

    for name in {"vmstate", "shell", "image"} & {p.name for p in (tmp_path / "saved").iterdir()}:
        file = tmp_path / "saved" / name
        whole = file.read_bytes()
        for damaged in (whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1])):
            file.write_bytes(damaged)
            refused(f"'{name}' was cut short or altered")
        file.write_bytes(whole)

    manifest = tmp_path / "saved/snapshot.json"
    original = manifest.read_text()
    manifest.write_text(original.replace('"vcpus": 1', '"vcpus": 2'))
    refused("snapshot.json was altered")
    manifest.write_text(json.dumps(json.loads(original) | {"format": 99}))
    refused("format 99")
    manifest.write_text(original[:50])
    refused("no usable snapshot")


@pytest.mark.firecracker
@pytest.mark.slow
def test_a_snapshot_from_another_cpu_or_firecracker_is_refused():
    with agentenv.Sandbox(backend="firecracker") as box:
        snapshot = box.snapshot()
    facts = snapshot._state.facts
    for what in ("CPU", "Firecracker"):
        snapshot._state.facts = {**facts, "requires": facts["requires"] | {what: "theirs"}}
        with pytest.raises(agentenv.SnapshotError, match=f"another {what}: theirs"):
            agentenv.Sandbox(snapshot=snapshot)
        assert not descendants()


def test_a_snapshots_memory_is_not_reused_while_a_child_process_has_it(closing):
    state = State({"memory": (memory := memory_file("memory"))}, {})
    memory.write(b"pages")
    closing((base := DiffBase(memory)).file)
    assert not base.reuse()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[memory.fileno()]):
        del state
        assert memory.closed
        assert not base.reuse()
    assert closing(base.reuse()).read() == b"pages"


def test_saving_replaces_a_snapshot_and_nothing_else(tmp_path):
    with agentenv.Sandbox(backend="namespace") as box:
        for word in ("old", "new"):
            box.run(f"word={word}")
            box.snapshot().save(tmp_path / "saved")
        (tmp_path / "thesis.txt").write_text("years of work")
        for precious in (tmp_path, tmp_path / "thesis.txt"):
            with pytest.raises(agentenv.SnapshotError, match="other than a snapshot"):
                box.snapshot().save(precious)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved", "thesis.txt"]
    with agentenv.Sandbox(snapshot_path=tmp_path / "saved") as restored:
        assert restored.run("echo $word").output == "new\n"
    with pytest.raises(agentenv.ArgumentError, match="vcpus is 2, but the snapshot's is 1"):
        agentenv.Sandbox(snapshot_path=tmp_path / "saved", vcpus=2)


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_snapshot_path_is_made_once_and_then_used(make_env, tmp_path):
    stamps = set()
    for _ in range(2):
        env = make_env(snapshot_path=tmp_path / "template", warm_spares=False)
        env.reset()
        assert env.step("submit yes")[1] == 1
        stamps.add((tmp_path / "template/snapshot.json").stat().st_ino)
    assert len(stamps) == 1


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("resets", [10, pytest.param(1000, marks=pytest.mark.heavy)])
def test_a_reset_never_gives_an_earlier_machines_reply(box, resets):
    for nonce in range(resets):
        box.reset()
        assert box.run(f"echo ${{nonce}}{nonce}; nonce=stale").output == f"{nonce}\n"


@pytest.mark.slow_when_emulated
def test_a_paused_machine_stands_still_and_then_goes_on(box):
    box.run("kept=yes; name=$(uname -n); while :; do echo $EPOCHSECONDS >>ticks; sleep 0.1; done &")
    eventually(lambda: box.run("test -s ticks").exit_code == 0)
    pid = box._machine.process.pid
    box.pause()
    box.pause()
    if box.backend == "firecracker":
        assert not is_running(pid)
    with pytest.raises(agentenv.UsageError, match="paused"):
        box.run("true")
    paused = int(time.time())
    time.sleep(3)
    box.resume()
    box.resume()

    assert box.run('test $name = "$(uname -n)" && echo $kept').output == "yes\n"
    eventually(lambda: int(box.run("tail -n 1 ticks").output) >= paused + 3)
    assert str(paused + 1) not in box.run("cat ticks").output
