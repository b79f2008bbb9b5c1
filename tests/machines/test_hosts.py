"""Hosts that lack something: agentenv works there, or names the cause and the mend."""

import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import agentenv
from agentenv._host.mounts import parse_mounts
from agentenv._host.userns.diagnosis import Host, apparmor_command
from agentenv.machines.firecracker.host import creates_vms_slowly
from agentenv.machines.namespace import cgroups
from tests.support import AMPLE, run_python, write_files

START = """
    import agentenv
    try:
        with agentenv.Sandbox(backend="namespace") as box:
            print(box.run("echo works").output)
    except agentenv.HostError as error:
        print(error)
"""

# A seccomp filter, as an old kernel or a container's runtime would act.
REFUSE_CALL = """
    import ctypes, errno, struct
    refuse, allow = (6, 0, 0, 0x50000 | errno.ENOSYS), (6, 0, 0, 0x7FFF0000)
    rows = [(0x20, 0, 0, 0), (0x15, 0, 1, {}), refuse, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
    prctl = ctypes.CDLL(None).prctl
    assert not prctl(38, 1, 0, 0, 0)
    assert not prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code)))
"""

APPARMOR = {"kernel.apparmor_restrict_unprivileged_userns": "1"}


def start_under_a_covered_proc(*prefix):
    rootless = ["--map-root-user"] if os.geteuid() else []
    container = ["unshare", "--pid", "--fork", "--mount-proc", *rootless]
    cover = ["sh", "-c", 'mount -t tmpfs cover /proc/driver && exec "$@"', "-"]
    argv = [*container, *cover, *prefix, sys.executable, "-c", textwrap.dedent(START)]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def test_a_covered_proc_is_no_obstacle_with_the_privilege():
    assert start_under_a_covered_proc() == "works\n\n"


def test_without_the_privilege_the_covering_mount_is_named():
    said = start_under_a_covered_proc("setpriv", "--bounding-set=-sys_admin")
    cause, remedy = said.split("\n", 1)
    assert "because a mount covers" in cause
    assert "/proc/driver" in cause
    assert remedy.strip()


@pytest.mark.parametrize(("name", "number"), [("close_range", 436), ("pidfd_open", 434)])
def test_a_missing_system_call_is_named(name, number):
    said = run_python(REFUSE_CALL.format(number) + START)
    assert f"refuses the system call {name}. agentenv needs Linux 5.10" in said


@pytest.fixture
def no_cgroup(monkeypatch):
    monkeypatch.setattr(cgroups, "find_parents", dict)


@pytest.mark.usefixtures("no_cgroup")
def test_with_no_cgroup_a_process_that_outgrows_the_memory_is_killed():
    with agentenv.Sandbox(backend="namespace", mem_size_mib=64) as box:
        assert box.run("ulimit -d; ulimit -v").output == "unlimited\n" * 2
        # It never ends, so only the limit can end it.
        hog = "tail < <(head -c 200M /dev/zero; sleep 999)"
        box.run(f"kept=yes; ({hog}; echo $? >status) 2>&- &")
        assert (
            box.run("until test -s status; do sleep 0.05; done; cat status", AMPLE).output
            == "137\n"
        )
        result = box.run(hog, AMPLE)
        assert (result.output, result.exit_code) == ("Killed\n", 137)
        assert box.run("echo $kept").output == "yes\n"


@pytest.mark.usefixtures("no_cgroup")
def test_with_no_cgroup_the_policys_processes_go_before_a_larger_trusted_one():
    def hog(mib, then):
        return f"tail -c 1G < <(head -c {mib}M /dev/zero; {then}) | wc -c"

    with agentenv.Sandbox(backend="namespace", mem_size_mib=128) as box:
        job = hog(50, "touch full; sleep 999").removesuffix(" | wc -c")
        box.run(f"({job}; touch killed) 2>&- & until test -e full; do sleep 0.05; done", AMPLE)
        trusted = hog(90, "until test -e killed; do sleep 0.05; done")
        assert box.run(trusted, AMPLE, trusted=True).output == f"{90 << 20}\n"


@pytest.mark.slow
@pytest.mark.usefixtures("no_cgroup")
def test_with_no_cgroup_neither_address_space_nor_shared_pages_are_taken_for_memory():
    program = """
        import mmap, os, threading, time
        untouched = mmap.mmap(-1, 2 << 30, mmap.MAP_PRIVATE)
        shared = b"x" * (400 << 20)
        for _ in range(4):
            if not os.fork():
                time.sleep(2)
                os._exit(0)
        threads = [threading.Thread(target=time.sleep, args=[2]) for _ in range(300)]
        [thread.start() for thread in threads]
        print([os.wait()[1] for _ in range(4)])
    """
    with agentenv.Sandbox("python", backend="namespace") as box:
        box.write("program.py", textwrap.dedent(program))
        assert box.run("python program.py", AMPLE).output == "[0, 0, 0, 0]\n"


@pytest.mark.parametrize(
    ("host", "advice"),
    [
        (Host("6.8.0-45-generic", sysctls=APPARMOR), "| sudo apparmor_parser -r"),
        (Host("6.8.0", "slurm", APPARMOR), "Ask the cluster's admins"),
        (Host("6.1.0", sysctls={"kernel.unprivileged_userns_clone": "0"}), "userns_clone=1"),
        (Host("5.14.0", "docker", {"user.max_user_namespaces": "0"}), "=65536` on the host"),
        (Host("6.1.0", "docker"), "systempaths=unconfined"),
        (Host("6.1.0", "podman"), "unmask=/proc/*"),
        (Host("6.1.0", "kubernetes"), "(not tried on a cluster):\n  securityContext"),
        (Host("5.10.0-36-amd64", "docker"), "Linux 5.11 or later, and this is 5.10.0-36"),
    ],
)
def test_the_remedy_fits_the_host(host, advice):
    assert advice in host.remedy()


def test_apparmors_mend_is_one_command_whatever_the_path(tmp_path):
    write_files(tmp_path, {"sudo": '#!/bin/sh\necho "$*" >>"$0.calls"; cat'})
    (tmp_path / "sudo").chmod(0o755)
    command = apparmor_command(Path("/home/o'x $(y) [1]/agentenv/_core/guest-agent"))
    done = subprocess.run(
        f"PATH={shlex.quote(str(tmp_path))}:$PATH; {command}", shell=True, capture_output=True
    )
    assert b""" "/home/o'x $(y) \\[1\\]/agentenv/_core/guest-agent" flags=""" in done.stdout
    assert sorted((tmp_path / "sudo.calls").read_text().splitlines()) == [
        "apparmor_parser -r",
        "tee /etc/apparmor.d/agentenv.home.o.x...y...1.",
    ]


def test_only_mounts_that_hide_something_count_as_covers():
    rows = ["/proc", "/proc/sys/fs/binfmt_misc", r"/proc/driver/a\040b", "/process"]
    mounts = parse_mounts("\n".join(f"1 2 0:3 / {row} rw shared:1 - tmpfs x rw" for row in rows))
    assert Host("6.1.0", mounts=mounts).proc_covers == ["/proc/driver/a b"]


def test_linux_6_1_creates_vms_slowly_unless_it_is_told_otherwise():
    plain, mended = (
        parse_mounts(f"1 2 0:3 / /sys/fs/cgroup rw - cgroup2 cgroup2 {options}")
        for options in ("rw,nsdelegate", "rw,favordynmods")
    )
    assert creates_vms_slowly("6.1.0-18-amd64", plain, "N")
    assert not creates_vms_slowly("6.1.0-18-amd64", mended, "N")
    assert not creates_vms_slowly("6.1.0-18-amd64", plain, "never")
    assert not creates_vms_slowly("6.12.0", plain, "N")
