"""What only the firecracker backend has."""

import gc
import os
import re
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

import agentenv
from agentenv._host.config import JAIL_USER, VmConfig
from agentenv.images.firecracker.downloads import installed_kernel
from agentenv.machines.firecracker.launcher import FirecrackerLauncher
from agentenv.sandbox.resolution.machines import resolve
from tests.images.layers import minimal_tar
from tests.support import descendants, eventually, machine_of, reap_orphans, start_python

pytestmark = pytest.mark.firecracker


def proc_number(pid, file, label):
    return int(re.search(rf"^{label}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)[1])


@contextmanager
def copying_no_base(machine):
    """The trainer and this machine's Firecracker write far less than its memory holds."""

    def written():
        return sum(proc_number(pid, "io", "wchar") for pid in ("self", machine.process.pid))

    base, before = 512 * os.fstat(machine._state.files["memory"].fileno()).st_blocks, written()
    yield
    assert 0 < written() - before < base / 4


@pytest.fixture
def no_collector():
    """A snapshot that only the collector can free would be freed too late."""
    gc.disable()
    yield
    gc.enable()


def overwrite(box, digit):
    """In place, so that every snapshot has it in the same page."""
    box.run(f"echo {digit} 1<>file")


def test_only_firecracker_is_denied_huge_pages():
    ours = proc_number("self", "status", "THP_enabled")
    for backend, expected in ("firecracker", 0), ("namespace", ours):
        with agentenv.Sandbox(backend=backend) as box:
            assert proc_number(box._machine.process.pid, "status", "THP_enabled") == expected
            assert proc_number("self", "status", "THP_enabled") == ours


@pytest.mark.slow
def test_a_fork_overwrites_the_last_ones_memory_only_when_nothing_uses_it(closing, no_collector):
    box = closing(agentenv.Sandbox(backend="firecracker"))
    overwrite(box, 1)
    live = closing(box.fork()[0])
    overwrite(box, 2)
    held = box.snapshot()
    overwrite(box, 3)
    box.run("echo earlier >other")
    box.fork()[0].close()
    overwrite(box, 4)
    with copying_no_base(box._machine):
        last = closing(box.fork()[0])
    overwrite(box, 5)
    box.pause(), box.resume()

    assert live.run("cat file").output == "1\n"
    assert closing(agentenv.Sandbox(snapshot=held)).run("cat file").output == "2\n"
    assert last.run("cat file other").output == "4\nearlier\n"
    assert box.run("cat file other").output == "5\nearlier\n"


@pytest.mark.slow
def test_dense_grading_and_forks_of_envs_reuse_the_last_snapshots_memory(closing, no_collector):
    task = agentenv.Task("", verify="echo 0.$(<file) >$REWARD_FILE", dense=True)
    options = {"backend": "firecracker", "tasks": [task], "warm_spares": False}
    envs = closing(agentenv.make_vec("Terminal-v0", 2, **options))
    envs.reset()

    def step(env_id, action):
        envs.send([action], [env_id])
        observations, rewards, *_ = envs.recv()
        return observations[0], round(rewards[0], 1)

    assert step(0, "echo 1 >file") == ("", 0.1)
    with copying_no_base(machine_of(envs)):
        assert step(0, "echo 3 1<>file") == ("", 0.2)

    machines = envs.unwrapped._engine.executor._provisioner._machines
    for _ in range(2):
        eventually(lambda: len(machines) == 2)
        with copying_no_base(machine_of(envs)):
            envs.fork(0, [1])
        assert step(1, "cat file; submit") == ("3\n", 0)
        envs.reset(options={"reset_mask": np.array([False, True])})


@pytest.mark.heavy
def test_a_snapshot_that_is_interrupted_spoils_no_later_one(closing, monkeypatch):
    box = closing(agentenv.Sandbox(backend="firecracker", mem_size_mib=192))
    overwrite(box, 1)
    box.snapshot()
    overwrite(box, 2)
    take = box._machine._vmm.pause_and_snapshot

    def interrupted(*files, diff):
        take(*files, diff=diff)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(box._machine._vmm, "pause_and_snapshot", interrupted)
        with pytest.raises(KeyboardInterrupt):
            box.snapshot()
    assert closing(box.fork()[0]).run("cat file").output == "2\n"


def test_the_shell_outlives_a_lost_connection():
    with agentenv.Sandbox(backend="firecracker") as box:
        box.run("kept=yes")
        box._machine.channel.close()
        box._machine.client.channel = box._machine._vmm.connect_guest(renew=False)
        assert box.run("echo $kept").output == "yes\n"


def test_a_refused_request_is_named_and_the_api_goes_on():
    spec = resolve(VmConfig(backend="firecracker"))
    good = ("PUT", "/machine-config", {"vcpu_count": 1, "mem_size_mib": 64})
    with closing(FirecrackerLauncher(spec)) as launcher, closing(launcher.start_vmm()) as vmm:
        with pytest.raises(agentenv.MachineError, match=r"PUT /vsock: .*unknown field `typo`"):
            vmm.send(good, ("PUT", "/vsock", {"typo": 1}), good)
        vmm.send(good)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mke2fs"), reason="needs e2fsprogs")
def test_a_users_own_kernel_and_rootfs_with_nothing_but_sh(tmp_path):
    tree = tmp_path / "tree"
    tree.mkdir()
    subprocess.run(["tar", "-xf", minimal_tar(tmp_path / "root.tar"), "-C", tree], check=True)
    for name in ("bash", "sh"):
        (tree / "usr/bin" / name).unlink()
    shutil.copy("/bin/dash", tree / "usr/bin/sh")
    subprocess.run(
        ["mke2fs", "-q", "-t", "ext4", "-d", tree, tmp_path / "root.ext4", "64M"], check=True
    )
    shutil.copytree(installed_kernel().parent, tmp_path / "kernel")
    (tmp_path / "vm.toml").write_text(
        'kernel_image = "kernel/vmlinux"\nrootfs = "root.ext4"\nmem_size_mib = 192\n'
    )

    task = agentenv.Task("", setup="echo 4 >number", verify='test "$ANSWER" = 4')
    options = {"tasks": [task], "step_timeout": 5, "warm_spares": False}
    with agentenv.make("Terminal-v0", vm_config=tmp_path / "vm.toml", **options) as env:
        env.reset()
        assert env.step("kept=yes; echo [$BASH_VERSION]; false")[0] == "[]\n"
        assert "Syntax error" in env.step("if then")[0]
        assert env.step("sleep 999; kept=no")[4]["timed_out"]
        assert env.step("echo $kept; submit $(cat number)")[:2] == ("yes\n", 1)


@pytest.mark.slow
def test_a_boot_that_fails_shows_the_guests_own_words(tmp_path):
    (tmp_path / "junk").write_bytes(bytes(1 << 20))
    with pytest.raises(agentenv.MachineError, match="no squashfs, ext4 or erofs"):
        agentenv.Sandbox(rootfs=tmp_path / "junk", mem_size_mib=192)


@pytest.mark.slow
def test_a_vm_that_is_too_small_for_its_kernel_says_so():
    with pytest.raises(agentenv.MachineError, match="mem_size_mib=32 did not boot"):
        agentenv.Sandbox(backend="firecracker", mem_size_mib=32)


@pytest.mark.slow
def test_a_guest_kernel_that_lacks_a_module_says_which(tmp_path):
    shutil.copytree(installed_kernel().parent, tmp_path / "kernel")
    (tmp_path / "kernel/modules/overlay.ko").unlink()
    with pytest.raises(agentenv.MachineError, match=r"lacks CONFIG_OVERLAY_FS.*agentenv setup"):
        agentenv.Sandbox(kernel_image=tmp_path / "kernel/vmlinux")


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_snapshot_from_another_host_kernel_warns_and_opens(tmp_path, monkeypatch):
    with agentenv.Sandbox(backend="firecracker") as box, monkeypatch.context() as elsewhere:
        box.run("kept=yes")
        elsewhere.setattr("platform.release", lambda: "5.10.0-theirs")
        box.snapshot().save(tmp_path / "saved")
    with pytest.warns(RuntimeWarning, match="under the host kernel 5.10.0-theirs"):
        snapshot = agentenv.Snapshot.load(tmp_path / "saved")
    with agentenv.Sandbox(snapshot=snapshot) as box:
        assert box.run("echo $kept").output == "yes\n"


needs_root = pytest.mark.skipif(os.geteuid(), reason="The jailer needs root.")


@pytest.mark.slow
@needs_root
def test_under_the_jailer_a_machine_does_all_that_it_otherwise_does(site, closing):
    (site.folder / "page").write_text("from the host")
    hosts = [f"127.0.0.1:{site.port}"]
    box = closing(
        agentenv.Sandbox(jailer=True, disk_mib=64, allowed_domains=hosts, frame_shape=[4])
    )
    (pid,) = descendants(box._machine.process.pid)
    assert f"Uid:\t{JAIL_USER}\t" in Path(f"/proc/{pid}/status").read_text()
    assert proc_number(pid, "status", "THP_enabled") == 0
    assert not {"etc", "proc", "usr"} & set(os.listdir(f"/proc/{pid}/root"))

    box.run("kept=yes; echo before >file; sync")
    child = closing(box.fork()[0])
    box.run("echo after >file; sync")
    child.pause()
    child.resume()
    assert child.run("echo $kept; cat file").output == "yes\nbefore\n"
    request = f"printf 'GET {site.url}/page HTTP/1.0\\r\\n\\r\\n' | tcp ${{http_proxy##*:}}"
    assert child.run(request).output.endswith("from the host")
    assert (child.frame().tolist(), child.exec("cat file").stdout) == ([0] * 4, b"before\n")


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
@needs_root
def test_a_jail_never_gets_its_earlier_copy_of_a_reused_memory_file():
    with agentenv.Sandbox(jailer=True) as box:
        for digit in "12":
            overwrite(box, digit)
            with box.fork()[0] as child:
                assert child.run("cat file").output == f"{digit}\n"


@pytest.mark.slow
@needs_root
def test_a_jailed_machine_ends_with_a_killed_trainer():
    code = """
        import agentenv
        box = agentenv.Sandbox(jailer=True)
        print(flush=True)
        box.run("sleep 999", 999)
    """
    with start_python(code) as trainer:
        assert trainer.stdout.readline() == "\n"
        assert len(descendants(trainer.pid)) == 2
        trainer.kill()
    reap_orphans()
