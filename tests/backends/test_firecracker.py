"""What only the firecracker backend has."""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import agentenv
from agentenv.backends.firecracker.launcher import FirecrackerLauncher
from agentenv.config import JAIL_USER, VmConfig
from agentenv.images.downloads import installed_kernel
from agentenv.images.sources import minimal_image
from agentenv.resolution.machines import resolve
from tests.support import descendants, reap_orphans, start_python

pytestmark = pytest.mark.firecracker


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
    subprocess.run(["tar", "-xf", minimal_image().source, "-C", tree], check=True)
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
def test_a_guest_kernel_that_lacks_a_module_says_which(tmp_path):
    shutil.copytree(installed_kernel().parent, tmp_path / "kernel")
    (tmp_path / "kernel/modules/overlay.ko").unlink()
    with pytest.raises(agentenv.MachineError, match=r"lacks CONFIG_OVERLAY_FS.*agentenv setup"):
        agentenv.Sandbox(kernel_image=tmp_path / "kernel/vmlinux")


@pytest.mark.slow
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
    assert not {"etc", "proc", "usr"} & set(os.listdir(f"/proc/{pid}/root"))

    box.run("kept=yes; echo before >file; sync")
    child = closing(box.fork()[0])
    box.run("echo after >file; sync")
    child.pause()
    child.resume()
    assert child.run("echo $kept; cat file").output == "yes\nbefore\n"
    request = f"printf 'GET {site.url}/page HTTP/1.0\\r\\n\\r\\n' | tcp ${{http_proxy##*:}}"
    assert child.run(request).output.endswith("from the host")
    assert child.frame().tolist() == [0] * 4


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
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
