"""Forks, groups and prepared snapshots that share their files, on the namespace backend."""

import os
import platform
import re
from contextlib import suppress

import pytest

import agentenv
from agentenv import Task
from agentenv._core import lib
from agentenv.machines.provisioning import snapshot_cache
from tests.support import eventually, machine_of

pytestmark = pytest.mark.parametrize("backend", ["namespace"])

KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
shares_all = pytest.mark.skipif(KERNEL < (6, 6), reason="Sharing folders needs Linux 6.6.")

CHANGES = """
    head -c 3000000 /dev/urandom >/opt/big; mkdir -p /opt/new/deep; echo a >/opt/new/deep/file
    echo linked >/opt/one; ln /opt/one /var/two; ln -s big /opt/link; mkfifo /opt/pipe
    rm /usr/bin/tac; echo shared >/dev/shm/file; chmod 700 /home; echo own >/app/file
    touch -d @1000 /opt /opt/big /opt/new
"""
LISTING = """
    find /opt /var /home /app /dev/shm/file ! -type d -printf '%p %y %m %s %l\n' | sort
    stat -c '%n %a' /home /opt/new; stat -c %Y /opt /opt/big /opt/new
    cat /opt/big /opt/one /var/two /opt/new/deep/file /dev/shm/file | cksum; type tac
"""
# mv would copy the folder instead, and the file would be a new one.
CAN_TELL = """
    echo more >>/opt/one; cmp=$(</var/two); [[ $cmp == *more ]] || echo links came apart
    changed=$(stat -c %z /opt/new/deep/file); sleep 0.02; mv /opt/new/deep /opt/new/moved
    [[ $changed == $(stat -c %z /opt/new/moved/file) ]] || echo not renamed
"""
OWN_MEGABYTES = "df -B 1000000 --output=used / | awk 'END { print $1 - 1 }'"


@pytest.fixture
def box(backend, closing):
    box = closing(agentenv.Sandbox(backend=backend, copy_on_write=True))
    box.run(CHANGES + "cd /tmp; kept=yes")
    return box


@shares_all
def test_forks_share_the_files_and_change_only_their_own(box, closing):
    before = box.run(LISTING).output
    machines = [box, *map(closing, box.fork(2))]
    for each in machines:
        assert each.run(LISTING).output == before
        assert each.run(f"echo $kept $PWD; {OWN_MEGABYTES}").output == "yes /tmp\n0\n"
    for number, each in enumerate(machines):
        each.run(f"echo {number} >>/opt/new/deep/file; rm /opt/big")
    for number, each in enumerate(machines):
        assert each.run("cat /opt/new/deep/file /opt/big 2>&-").output == f"a\n{number}\n"
    box.close()
    machines[1].reset()
    assert machines[1].run(LISTING).output == before
    assert machines[1].run(CAN_TELL).output == "links came apart\nnot renamed\n"


def test_a_trusted_script_cannot_change_what_is_shared(box, closing):
    before = box.run(LISTING).output
    first, second = map(closing, box.fork(2))
    script = "echo x >>/opt/big; for fd in /proc/1/fd/*; do echo x >>$fd/upper/opt/one; done; :"
    for each in (box, first):
        assert each.run(script, trusted=True).exit_code == 0
    assert second.run(LISTING).output == before


def test_forks_of_forks_go_past_the_most_layers_and_can_be_saved(box, closing, tmp_path):
    for number in range(lib.WIRE_MAX_LAYERS + 2):
        box.run(f"echo {number} >/opt/file{number}; rm -f /opt/file{number - 2}")
        before = box.run(LISTING).output
        child = closing(box.fork()[0])
        box.close()
        box = child
        assert box.run(LISTING).output == before
    box.snapshot().save(tmp_path / "saved")
    box.close()
    loaded = closing(agentenv.Sandbox(snapshot_path=tmp_path / "saved"))
    assert loaded.run(LISTING).output == before


def test_a_parent_with_a_process_keeps_it_and_its_forks_get_copies(box, closing):
    box.run("sleep 999 &")
    child = closing(box.fork(processes="drop")[0])
    assert (box.run("kill -0 $!").exit_code, child.run(OWN_MEGABYTES).output) == (0, "3\n")


@shares_all
def test_an_env_that_forks_keeps_its_proxy_its_clock_and_its_grading(make_envs, site):
    task = Task(
        "",
        setup=CHANGES,
        verify="test -s /opt/big && test $(</app/file) = $ANSWER",
        allowed_domains=[f"127.0.0.1:{site.port}"],
        dense=True,
    )
    envs = make_envs(2, tasks=[task], copy_on_write=True)
    envs.reset()
    envs.step(["echo mine >/app/file", "true"])
    envs.fork(0, [1])
    get = f"printf 'GET {site.url}/ HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n' | tcp 61080 12"
    texts = envs.step([f"{OWN_MEGABYTES}; {get}"] * 2)[0]
    assert texts == ("0\nHTTP/1.1 200",) * 2
    assert envs.step(["submit mine", "submit own"])[1].tolist() == [1, 0]


@pytest.mark.parametrize("phase", ["setup", "prepare"])
@pytest.mark.parametrize(
    ("option", "own", "told"),
    [
        (None, 0, ""),
        (False, 3, ""),
        (True, 0, "links came apart\nnot renamed\n" if KERNEL >= (6, 6) else ""),
    ],
)
def test_groups_and_preparations_share_unless_told_not_to(make_envs, phase, option, own, told):
    task = Task("", **{phase: f"{CHANGES} ({LISTING}) >/tmp/listing 2>/dev/null; :"})
    envs = make_envs(2, tasks=[task], group_size=2, copy_on_write=option)
    for _ in range(2):
        envs.reset()
        listed, kept = envs.step([f"({LISTING}) 2>/dev/null", "cat /tmp/listing"])[0]
        assert listed == kept
        assert envs.step([f"{OWN_MEGABYTES}; {CAN_TELL}"] * 2)[0] == (f"{own}\n{told}",) * 2


def test_by_default_a_fork_leaves_its_parent_untouched(backend, closing):
    box = closing(agentenv.Sandbox(backend=backend))
    box.run(CHANGES + "exec 7</opt/one")
    child = closing(box.fork()[0])
    assert (box.run("cat <&7").output, child.run(CAN_TELL).output) == ("linked\n", "")


def test_a_shared_preparation_is_spilled_whole(make_env, monkeypatch):
    monkeypatch.setattr(snapshot_cache, "MEMORY_SHARE", 1e-9)
    tasks = [Task("", prepare=f"{CHANGES} echo {name} >/opt/name") for name in "ab"]
    env, seen = make_env(warm_spares=False), []
    for task in tasks * 3:
        env.reset(options={"task": task})
        seen.append(env.step(f"cat /opt/name; {LISTING}")[0])
    assert (seen[0][0], seen[1][0], seen) == ("a", "b", seen[:2] * 3)


@shares_all
def test_a_layer_counts_against_no_later_episode_and_goes_with_its_last_user(make_envs):
    envs = make_envs(2, tasks=[Task("")], copy_on_write=True, warm_spares=False)
    envs.reset()
    envs.step([CHANGES, "true"])
    source = machine_of(envs).process.pid
    envs.fork(0, [1])
    holder = machine_of(envs, 1)._layers[0]._client.channel.fd
    inode = os.fstat(holder).st_ino
    for _ in range(2):
        envs.reset()
        assert source not in [machine_of(envs, env_id).process.pid for env_id in range(2)]
    eventually(lambda: inode not in open_inodes())


def open_inodes():
    inodes = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            inodes.add(os.fstat(int(name)).st_ino)
    return inodes


def test_by_default_a_full_disk_stays_full(make_envs):
    task = Task("", prepare="head -c 60M /dev/zero >/var/log")
    envs = make_envs(1, tasks=[task], mem_size_mib=128)
    envs.reset()
    assert "No space" in envs.step(["head -c 20M /dev/zero >more"])[0][0]


@shares_all
def test_layers_cost_their_parent_no_memory_and_stay_within_its_room(backend, closing):
    box = closing(agentenv.Sandbox(backend=backend, copy_on_write=True, mem_size_mib=64))
    box.run("rmdir /root")
    for number in range(4):
        assert box.run(f"rm -f /opt/*; head -c 20M /dev/zero >/opt/{number}").exit_code == 0
        with box.fork()[0] as child:
            own = child.run(f"ls /opt; test ! -e /root && {OWN_MEGABYTES}").output
            assert own == f"{number}\n{20 if number else 0}\n"
    with pytest.raises(agentenv.SnapshotError, match=r"40 MiB, .* room for 32 MiB"):
        box.snapshot()


def test_a_task_is_prepared_again_if_its_layer_dies(make_env):
    env = make_env(tasks=[Task("", prepare=CHANGES)], warm_spares=False)
    env.reset()
    (layer,) = machine_of(env)._layers
    layer._process.kill()
    eventually(lambda: not layer.is_alive())
    env.reset()
    assert env.step("wc -c </opt/big")[0] == "3000000\n"
