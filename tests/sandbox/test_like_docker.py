"""What an ordinary image finds around it, where a task can tell."""

import pytest

import agentenv
from agentenv import Task
from agentenv.machines.namespace import cgroups
from tests.support import AMPLE, write_files

on_namespace = pytest.mark.parametrize("backend", ["namespace"])

NETWORK = """
import socket
name = socket.gethostname()
with socket.create_server((name, 80)):
    socket.create_connection((name, 80)).close()
print(socket.getfqdn() == name)
print(socket.getaddrinfo("localhost", 1, socket.AF_INET, flags=socket.AI_ADDRCONFIG)[0][4][0])
socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP).close()
"""


def test_the_host_name_resolves_in_clones_too(box, closing):
    knock = "{ : >/dev/tcp/$1/1; } 2>&1 | grep -qi refused && echo resolves"
    box.run(f"knock() {{ {knock}; }}; first=$HOSTNAME; touch /etc/hostname")
    assert box.run("knock $(uname -n); knock nowhere").output == "resolves\n"
    child = closing(box.fork()[0])
    *knocks, name, exported, noted = child.run(
        "knock $(uname -n); knock $first; uname -n; printenv HOSTNAME; cat /etc/hostname"
    ).output.split()
    assert (knocks, exported, noted) == (["resolves"] * 2, name, name)


@on_namespace
def test_it_resolves_beside_a_tasks_own_hosts_file(play):
    task = Task("", files={"/etc/hosts": "127.0.0.1 db"})
    assert play(task, "sed s/$HOSTNAME/NAME/ /etc/hosts")[0] == "127.0.0.1 db\n127.0.1.1\tNAME\n"


@on_namespace
def test_files_in_sys_as_the_first_release_allowed_are_kept(make_envs):
    envs = make_envs(2, tasks=[Task("", files={"/sys/class/made/up": "1"})], warm_spares=False)
    envs.reset()
    envs.fork(0, [1])
    assert envs.step(["cat /sys/class/made/up"] * 2)[0] == ("1", "1")


@on_namespace
def test_naming_a_clone_follows_no_link_of_the_policys(box, closing):
    box.run("echo mine >target; ln -sf /app/target /etc/hosts; mkfifo /etc/hostname")
    assert closing(box.fork()[0]).read("target") == b"mine\n"


@pytest.mark.slow
def test_an_ordinary_user_serves_on_port_80_under_the_host_name(backend, closing):
    box = closing(agentenv.Sandbox("python", backend=backend))
    box.write("network.py", NETWORK)
    assert box.run("as-user nobody python network.py", AMPLE).output == "True\n127.0.0.1\n"

    # script(1) is the image's own, and runs its command once.
    assert box.run("script -qc 'echo >>count' /dev/null; wc -l <count", AMPLE).output == "1\n"
    online = "lscpu --parse=CPU | grep -vc '^#'; python -c 'import os; print(os.cpu_count())'"
    assert box.run(online, AMPLE).output == "1\n1\n"
    assert 900 < int(box.run("free -m").output.split()[7]) <= 1024


def test_programs_find_their_quotas_and_a_containers_own_files(box):
    for command, expected in {
        "nproc": "1\n",
        "grep -c '^[0-9]*$' /sys/devices/system/cpu/online": "1\n",
        "awk '/MemTotal/ { print 200000 < $2 && $2 <= 262144 }' /proc/meminfo": "1\n",
        "echo $(($(</sys/fs/cgroup/memory.max) <= 256 << 20))": "1\n",
        "echo /sys/class/net/*": "/sys/class/net/lo\n",
        "{ : >/sys/x; : >/sys/fs/cgroup/memory.max; } 2>&1 | grep -c Read-only": "2\n",
        "echo -n mine >/proc/self/comm; cat /proc/$$/comm": "mine\n",
        "cat /proc/sys/net/ipv4/ip_unprivileged_port_start": "0\n",
        "find ${PATH%%:*} -maxdepth 1 ! -type d -printf '%f\\n' | sort": (
            "as-user\nsubmit\ntcp\nuntrusted\n"
        ),
        "printenv LD_PRELOAD": "",
    }.items():
        assert box.run(command).output == expected, command
    if box.backend == "firecracker":
        assert "Read-only" in box.run("echo b >/proc/sysrq-trigger").output


def test_the_cpu_quota_is_told_on_namespace():
    with agentenv.Sandbox(backend="namespace", vcpus=3) as box:
        assert box.run("nproc; cat /sys/fs/cgroup/cpu.max").output == "3\n300000 100000\n"
        assert box.run("nproc", trusted=True).output == "3\n"
        is_real = box.run("grep -c cgroup2 /proc/mounts").output == "1\n"
    assert is_real == bool(cgroups.is_unified() and cgroups.find_parents())


def test_the_shell_reports_a_crash_and_nothing_else(box):
    for command, output, status in [
        ("sh -c 'kill -SEGV $$'", "Segmentation fault\n", 139),
        ("sleep 999 & sh -c 'kill -9 $$'; echo next", "Killed\nnext\n", 0),
        ("(sh -c 'kill $$'; :) & wait $!", "Terminated\n", 0),
        ("kill -9 %1; true & wait; yes | head -n 1; (exit 139)", "y\n", 139),
    ]:
        assert box.run(command) == agentenv.Result(output, status, False, False, 0)


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_the_shell_reports_running_out_of_memory(box):
    assert box.run("tail /dev/zero", AMPLE) == agentenv.Result("Killed\n", 137, False, False, 0)


def test_a_verifier_can_check_a_pid_that_the_policy_saved(play):
    task = Task(
        "",
        setup="for _ in 1 2 3; do /bin/true; done; sleep 777 & echo $! >setups",
        verify="grep -q 777 /proc/$(<setups)/cmdline && kill -0 $(<pid) && "
        "grep -q 888 /proc/$(<pid)/cmdline && "
        "! untrusted sh -c 'grep -qs /scrip[t] /proc/*/cmdline'",
    )
    start = "sleep 888 & echo $! >pid; until grep -q 888 /proc/$!/cmdline; do :; done"
    assert play(task, start, "submit")[1] == 1


def test_pids_agree_again_after_forks_outside_and_tell_nothing_of_them(box):
    for _ in range(2):
        box.run("for _ in 1 2 3; do /bin/true; done", trusted=True)
        pid = box.run("sleep 999 & echo $!").output.strip()
        assert (
            box.run(f"grep NSpid /proc/{pid}/status", trusted=True).output.split()[1:] == [pid] * 2
        )


@on_namespace
def test_the_shells_pid_does_not_count_the_set_ups_processes(play):
    task = Task("", setup="for _ in $(seq $AGENTENV_SEED); do /bin/true; done")
    assert play(task, "echo $$", seed=1)[0] == play(task, "echo $$", seed=9)[0]


def test_a_scripts_background_job_stays_out_of_later_output_and_lives_on(box):
    job = "until test -e go; do sleep 0.05; done; head -c 100000 /dev/zero; echo late; touch done"
    assert box.run(f"({job}) & echo first", trusted=True).output == "first\n"
    wait = "touch go; until test -e done; do sleep 0.05; done; echo second"
    assert box.run(wait, AMPLE, trusted=True).output == "second\n"


def test_a_script_that_leaves_no_job_leaves_no_descriptor():
    with agentenv.Sandbox(backend="namespace") as box:
        counts = {box.run("echo /proc/1/fd/* | wc -w", trusted=True).output for _ in range(20)}
    assert max(map(int, counts)) - min(map(int, counts)) <= 4  # those of the script that counts


@pytest.mark.slow
def test_a_folder_of_the_image_can_be_renamed_once_it_has_been_moved(backend, closing):
    """Without root, overlayfs cannot rename it at first. docs/docker.md gives this way round."""
    box = closing(agentenv.Sandbox("python", backend=backend))
    rename = 'perl -e \'rename "/etc/apt", "/etc/new" or print $!\''
    if backend == "namespace":
        assert box.run(rename).output == "Invalid cross-device link"
        box.run("mv /etc/apt /etc/apt~ && mv /etc/apt~ /etc/apt")
    assert box.run(f"{rename}; ls -d /etc/new").output == "/etc/new\n"


@pytest.mark.slow
@on_namespace
def test_a_build_reads_no_start_up_file_and_leaves_no_name(backend, closing, tmp_path):
    dockerfile = """
        FROM agentenv/minimal
        COPY root /
        RUN echo "[$READ]" >/seen && { : >/dev/tcp/$(uname -n)/1; } 2>&1 | grep -i refused
    """
    files = {"Dockerfile": dockerfile, "root/root/.bashrc": "export READ=yes", "root/sys/x": ""}
    box = closing(agentenv.Sandbox(write_files(tmp_path, files), backend=backend))
    assert box.run("cat /seen; echo $READ; grep -o agentenv /etc/hosts").output == (
        "[]\nyes\nagentenv\n"
    )
