"""What happens to a trainer's whole process, and to the host around it."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

import agentenv
from agentenv.images.firecracker.downloads import installed_kernel
from tests.support import (
    descendants,
    eventually,
    is_running,
    reap_orphans,
    run_python,
    start_python,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def new_cache(tmp_path, monkeypatch, backend):
    home = tmp_path / "cache"
    home.mkdir()
    if backend == "firecracker":
        (home / "kernel").symlink_to(installed_kernel().parent)
    monkeypatch.setenv("AGENTENV_HOME", str(home))
    return home


def test_no_machine_survives_a_killed_trainer_and_its_files_are_swept(backend, nothing_is_left):
    code = f"""
        import agentenv, time
        envs = agentenv.make_vec("Terminal-v0", 2, backend={backend!r}, warm_spares=False)
        envs.reset()
        envs.send(["sleep 999", "trap '' INT TERM HUP; while :; do :; done"])
        print("running", flush=True)
        time.sleep(999)
    """
    with start_python(code) as trainer:
        assert trainer.stdout.readline() == "running\n"
        assert len(descendants(trainer.pid)) >= 2
        trainer.kill()
    reap_orphans()
    agentenv.Sandbox(backend=backend).close()
    assert not os.listdir(nothing_is_left)


def test_a_forked_worker_has_machines_of_its_own_and_keeps_none_of_the_trainers_alive(backend):
    code = f"""
        import agentenv, os, time, warnings
        box = agentenv.Sandbox(backend={backend!r})
        machine = box._machine
        warnings.simplefilter("ignore")
        if not os.fork():
            with agentenv.Sandbox(backend={backend!r}) as own:
                assert own.run("echo own").output == "own\\n"
            print(os.getpid(), machine.process.pid, flush=True)
        time.sleep(999)
    """
    with start_python(code) as trainer:
        worker, machine = map(int, trainer.stdout.readline().split())
        assert is_running(machine)
        trainer.kill()
    eventually(lambda: not is_running(machine))
    os.kill(worker, signal.SIGKILL)
    reap_orphans()
    agentenv.Sandbox(backend=backend).close()


def test_a_trainer_that_forgets_to_close_leaves_nothing(backend):
    code = f"""
        import agentenv
        envs = agentenv.make_vec("Terminal-v0", 2, backend={backend!r})
        envs.reset()
        print(envs.step(["echo hi"] * 2)[0][0], end="")
    """
    assert run_python(code) == "hi\n"


@pytest.mark.heavy_when_emulated
def test_two_processes_building_at_once_both_get_a_whole_one(backend, new_cache):
    code = f"""
        import agentenv
        with agentenv.Sandbox(backend={backend!r}) as box:
            print(box.run("echo whole | cat").output, end="")
    """
    with start_python(code) as first, start_python(code) as second:
        assert [first.communicate()[0], second.communicate()[0]] == ["whole\n"] * 2
    assert not list(new_cache.rglob("agentenv-tmp-*"))


@pytest.mark.heavy_when_emulated
def test_a_full_disk_is_named_and_nothing_half_written_is_loaded(backend, new_cache, tmp_path):
    """Runs in a mount namespace, where it can have a small disk, and no /dev/shm to speak of."""
    code = f"""
        import agentenv, os, subprocess, pytest
        def mount(options, path):
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", path], check=True)

        mount("size=4k", "/dev/shm")
        images, saved = "{new_cache}/images-2", "{tmp_path}/disk"
        for folder in (images, saved):
            os.mkdir(folder)
            mount("size=1m", folder)
        with pytest.raises(agentenv.HostError, match="No space left.*free some disk"):
            agentenv.Sandbox(backend={backend!r})

        mount("remount,size=1g", images)
        with agentenv.Sandbox(backend={backend!r}) as box:
            with pytest.raises(agentenv.HostError, match="save the snapshot.*No space left"):
                box.snapshot().save(saved + "/snapshot")
            assert not os.listdir(saved)
            print(box.run("echo works").output, end="")
    """
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    argv = ["unshare", "--mount", *as_root, sys.executable, "-c", textwrap.dedent(code)]
    assert subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout == b"works\n"
