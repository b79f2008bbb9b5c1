"""A machine is held to what it was given, or the user is told that it is not."""

import warnings

import pytest

import agentenv
from agentenv.machines.namespace import cgroups
from tests.support import AMPLE, machine_of


@pytest.mark.slow
def test_a_private_disk_has_its_size(backend, closing):
    box = closing(agentenv.Sandbox(backend=backend, disk_mib="64M"))
    assert "No space left" in box.run("head -c 80M /dev/zero >fill", AMPLE).output
    assert box.run("rm fill; echo room >note; cat note", AMPLE).output == "room\n"


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_private_disk_and_the_quotas_are_part_of_a_snapshot(backend, closing, tmp_path):
    box = closing(agentenv.Sandbox(backend=backend, disk_mib="64M", max_processes=20))
    box.run("echo parent >note")
    box.snapshot().save(tmp_path / "saved")
    child = closing(agentenv.Sandbox(snapshot=agentenv.Snapshot.load(tmp_path / "saved")))
    box.run("echo changed >note; sync")
    child.pause(), child.resume()
    if backend == "firecracker":
        child.run("sync; echo 3 >/proc/sys/vm/drop_caches", trusted=True)
    assert child.read("note") == b"parent\n"
    assert "fork" in child.run("for i in {1..30}; do sleep 99 & done", 5).output


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_private_disk_can_hold_more_than_the_memory(backend):
    with agentenv.Sandbox(backend=backend, mem_size_mib=160, disk_mib="1G") as box:
        assert (
            box.run("head -c 170M /dev/zero >large; stat -c %s large", AMPLE).output
            == f"{170 << 20}\n"
        )


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_disk_above_half_the_memory_is_bounded_too(backend):
    with agentenv.Sandbox(backend=backend, mem_size_mib=160, disk_mib=100) as box:
        box.run("for i in {1..8}; do head -c 60M /dev/zero >$i; done", AMPLE)
        assert 90 <= int(box.run("du -sm .").output.split()[0]) < 200
        assert box.run("head -c 1M /dev/zero >more").exit_code
        box.run("rm *")
        assert box.run("head -c 80M /dev/zero >more", AMPLE).exit_code == 0


@pytest.mark.slow
def test_lifting_the_limit_on_files_ends_the_episode():
    task = agentenv.Task("", verify="sleep 1; false", limits={"mem_size_mib": 160, "disk_mib": 100})
    greedy = "for i in {1..200}; do (ulimit -f hard; head -c 20M /dev/zero >$i); done"
    with agentenv.make("Terminal-v0", backend="namespace", tasks=[task], step_timeout=AMPLE) as env:
        env.reset()
        assert "The shell ended" in env.step(greedy)[0]
        _, _, terminated, _, info = env.step("ls")
        assert (terminated, machine_of(env).process.has_exited()) == (True, False)
        assert "kept writing past disk_mib" in info["reward_reason"]
        assert "The verifier exited with status 1" in info["reward_reason"]


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_by_default_files_are_on_disk_and_no_memory(make_env):
    task = agentenv.Task("", image="python", verify="test -s built")
    env = make_env(tasks=[task], warm_spares=False, mem_size_mib=256, step_timeout=600)
    for _ in range(2):
        env.reset()
        heap = "python -c 'print(len(b\"x\" * (140 << 20)))' >built"
        output, reward, *_ = env.step(f"ls; head -c 300M /dev/zero >large && {heap}; submit")
        assert (output, reward) == ("", 1)


def test_a_quota_that_cannot_be_enforced_is_never_silent(monkeypatch):
    monkeypatch.setattr(cgroups, "find_parents", dict)  # as on a host that delegates none
    for option in ({"vcpus": 1}, {"mem_size_mib": 128}):
        with pytest.warns(RuntimeWarning, match=f"cannot enforce {next(iter(option))}"):
            agentenv.Sandbox(backend="namespace", **option).close()
    with warnings.catch_warnings(action="error"):
        agentenv.Sandbox(backend="namespace", disk_mib=64, max_processes=20).close()
