"""The host from the guest, the agent from the policy, and one machine from another."""

import os
import socket
from pathlib import Path

import pytest

import agentenv
from tests.support import BRIEFLY, SLOW_TO_EXIT, descendants, eventually, machine_of

CAPABILITIES = {"SYS_MODULE": 16, "SYS_RAWIO": 17, "SYS_PTRACE": 19, "SYS_ADMIN": 21, "MKNOD": 27}


def test_nothing_of_the_host_is_visible(backend, closing, monkeypatch, tmp_path):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    box = closing(agentenv.Sandbox(backend=backend))
    assert "hunter2" not in box.run("env; cat /proc/*/environ", trusted=True).output
    assert box.run(f"ls {tmp_path} || ls {__file__}").exit_code
    assert (
        box.run("echo /etc/*").output
        == "/etc/group /etc/hosts /etc/ld.so.cache /etc/nsswitch.conf /etc/passwd\n"
    )
    assert box.run("grep -ao '/[[:graph:]]*' /etc/ld.so.cache | xargs ls").exit_code == 0
    assert box.run("find /home /root /tmp /var /opt -mindepth 1").output == ""
    assert box.run("find /dev -type b").output == ""
    assert box.run("echo $HOSTNAME").output.strip() != socket.gethostname()


def test_the_only_network_is_the_guests_own_loopback(box):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = box.run(f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}")
    assert "Connection refused" in result.output
    assert box.run("tail -n +2 /proc/net/route").output == ""


def test_the_policy_is_root_without_the_dangerous_capabilities(box):
    lines = box.run("cat /proc/self/status").output.splitlines()
    status = dict(line.split(":\t") for line in lines if ":\t" in line)
    assert status["Uid"].split()[0] == "0"
    assert status["Seccomp"] == "2"
    for name, bit in CAPABILITIES.items():
        assert not (int(status["CapBnd"], 16) | int(status["CapPrm"], 16)) >> bit & 1, name
    assert box.run("cat /proc/sys/user/max_user_namespaces").output == "0\n"
    assert "Read-only" in box.run("echo 1 >/proc/sys/user/max_user_namespaces").output


def test_the_policy_cannot_reach_what_runs_outside_its_container(box):
    box.run("sleep 999 & echo $! >/app/pid", trusted=True)
    assert "sleep" not in box.run("cat /proc/[0-9]*/comm").output
    assert box.run("cat /proc/1/environ || cat /proc/1/exe || ls /proc/1/root/").exit_code
    assert box.run("rm /dev/agentenv/submit || untrusted true").exit_code
    box.run("kill -9 -1 1")
    assert box.run("kill -0 $(cat /app/pid)", trusted=True).exit_code == 0


def test_what_ran_in_a_container_is_gone_before_the_next_ones_shell_starts(box):
    """A build's next step, or a restarted server, must not meet it."""
    has_reader = "dd if=/dev/null of=held oflag=nonblock 2>/dev/null && echo yes || echo no"
    assert box.run(f"mkfifo held; exec 6<>held; {SLOW_TO_EXIT}; exec 6<&-").exit_code == 0
    assert box.run(has_reader).output == "yes\n"
    box._machine.client.start_shell(startup_files=False)
    assert box.run(has_reader).output == "no\n"


def test_root_in_a_namespace_guest_is_not_the_hosts_root():
    with agentenv.Sandbox(backend="namespace") as box:
        agent = box._machine.process.pid
        for pid in [agent, *descendants(agent)]:
            line = next(
                x for x in Path(f"/proc/{pid}/status").read_text().split("\n") if "Uid" in x
            )
            assert "0" not in line.split()


def test_changing_owners_succeeds_whatever_ids_there_are(box):
    result = box.run("touch f && chown 1000:1000 f && stat -c %u f; wc -l </proc/self/uid_map")
    has_one_id = box.backend == "namespace" and result.output.endswith("\n1\n")
    assert result.output.split()[0] == ("0" if has_one_id else "1000")


def test_nothing_of_an_episode_reaches_a_sibling_or_the_next(make_envs):
    envs = make_envs(2)
    envs.reset()
    litter = "export mark=1; touch /app/f /tmp/f /dev/shm/f /etc/f; rm /bin/tac; sleep 999 &"
    look = "echo $mark; ls /{app,tmp,dev/shm,etc}/f 2>&-; type tac; grep -h sleep /proc/*/comm"
    clean = "\ntac is /usr/bin/tac\n"
    envs.step([litter, ""])
    dirty, sibling = envs.step([look, look])[0]
    assert dirty != clean
    assert sibling == clean
    envs.reset()
    assert envs.step([look, look])[0] == (clean, clean)


@pytest.mark.parametrize(
    "havoc",
    [
        pytest.param(
            "bomb() { bomb | bomb & }; bomb; sleep 1",
            marks=[pytest.mark.slow, pytest.mark.heavy_when_emulated],
        ),
        pytest.param("tail /dev/zero", marks=pytest.mark.slow),
        pytest.param("cat /dev/zero >big; cat /dev/zero >/dev/shm/big", marks=pytest.mark.slow),
        "kill -9 -1",
        pytest.param("rm -rf /*; exit", marks=pytest.mark.heavy_when_emulated),
        "reboot -f; echo b >/proc/sysrq-trigger; kill -9 1",
    ],
)
def test_havoc_harms_only_its_own_episode(make_envs, havoc):
    envs = make_envs(2, step_timeout=10 * BRIEFLY, autoreset_mode="SameStep", warm_spares=False)
    envs.reset()
    for action in [havoc, "echo still here"]:
        observations, _, _, truncated, info = envs.step([action, "echo calm"])
        assert (observations[1], truncated[1]) == ("calm\n", False)
        if truncated[0]:
            assert info["final_info"]["failure_reason"][0] == "machine_fault"
            assert info["final_info"]["error"][0]
    envs.reset()
    assert envs.step(["ls /app; ls /bin/ls"] * 2)[0] == ("/bin/ls\n",) * 2


@pytest.mark.slow
def test_the_policys_memory_and_processes_are_limited(backend, closing):
    box = closing(agentenv.Sandbox(backend=backend, mem_size_mib=160))
    assert box.run("head -c 200M /dev/zero | tail", 200).exit_code
    assert "No space left" in box.run("head -c 100M /dev/zero >big; rm big", 200).output
    box.run(": >complaints; (for _ in {1..300}; do sleep 999 & done) 2>complaints &")
    eventually(lambda: b"fork: retry" in box.read("complaints"))
    count = "grep -l '^sleep' /proc/[0-9]*/comm | wc -l"
    assert 0 < int(box.run(count, trusted=True).output) < 160


def test_machines_are_pinned_in_turn(make_envs):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    envs = make_envs(2, cpu_affinity=cpus, warm_spares=False)
    envs.reset()
    pins = []
    for pid in (machine_of(envs, env_id).process.pid for env_id in range(2)):
        tasks = [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
        (pin,) = {frozenset(os.sched_getaffinity(task)) for task in tasks + descendants(pid)}
        pins += pin
    assert sorted(set(pins)) == cpus
