"""Nothing that an episode does reaches the next ones on its machine."""

import os
import signal

import pytest

from agentenv import Task
from agentenv.machines.provisioning import idle
from tests.support import (
    HOW_IT_RUNS,
    descendants,
    eventually,
    is_running,
    machine_of,
    sleepers,
)

on_namespace = pytest.mark.parametrize("backend", ["namespace"])

# With what any process may do. Each line is tried, and what it may not do fails.
MESS = r"""
import ctypes, os, resource, socket, struct, subprocess
libc = ctypes.CDLL(None)
def attempt(*lines):
    for line in lines:
        try: exec(line, globals())
        except OSError: pass
def put(path, text="1"):
    with open(path, "w") as file: file.write(text)
def mount(source, target, kind=b"", flags=0):
    libc.mount(source, target, kind, ctypes.c_ulong(flags), None)
def in_flight(name):
    held, (a, b) = socket.socket(socket.AF_UNIX), socket.socketpair()
    held.bind(name)
    socket.send_fds(a, [b"x"], [held.fileno(), a.fileno(), b.fileno()])
def talk():
    server = socket.create_server(("127.0.0.1", 4321))
    socket.create_connection(("127.0.0.1", 4321)).close()
def flow_label():
    request = socket.inet_pton(socket.AF_INET6, "::1") + struct.pack("!I", 77)
    request += struct.pack("BBHHHI", 0, 255, 1, 100, 100, 0)
    socket.socket(socket.AF_INET6, socket.SOCK_DGRAM).setsockopt(socket.IPPROTO_IPV6, 32, request)
def harm(pid):
    attempt(
        f"resource.prlimit({pid}, resource.RLIMIT_MSGQUEUE, (7, 7))",
        f"os.setpriority(os.PRIO_PROCESS, {pid}, 5)",
        f"os.sched_setaffinity({pid}, [min(os.sched_getaffinity(0))])",
        f"put('/proc/{pid}/oom_score_adj', '777')",
        f"put('/proc/{pid}/coredump_filter', '0')",
        f"put('/proc/{pid}/autogroup', '7')",
        f"os.chmod('/proc/{pid}/exe', 0o777) if 'bash' in os.readlink('/proc/{pid}/exe') else 0",
    )
KINDS = {
    "files": [
        *(f"put('{path}/litter')" for path in "/ /app /tmp /etc /usr/bin /dev/shm /dev".split()),
        "put('/root/.bashrc', 'litter=1')",
        "os.unlink('/usr/bin/tac')",
    ],
    "processes": ["subprocess.Popen(['setsid', 'sleep', '999'])"],
    "sockets": ["in_flight(b'\\0litter')"],
    "packets": ["talk()"],
    "refusals": ["socket.socket().connect(('192.0.2.1', 9))"],
    "labels": ["flow_label()"],
    "ipc": [
        "libc.shmget(1, 4096, 0o1666), libc.semget(1, 1, 0o1666), libc.msgget(1, 0o1666)",
        "libc.mq_open(b'/litter', os.O_CREAT | os.O_RDWR, 0o666, None)",
    ],
    "sysctls": [
        f"put('/proc/sys/{name}', '{value}')"
        for name, value in {
            "net/ipv4/ip_default_ttl": 9, "net/core/somaxconn": 9, "kernel/shmmni": 9,
            "fs/mqueue/msg_max": 9, "user/max_inotify_watches": 9, "user/max_user_namespaces": 9,
            "user/max_pid_namespaces": 9,
        }.items()
    ] + ["libc.setdomainname(b'litter', 6)"],
    "limits": [f"harm({pid})" for pid in os.listdir("/proc") if pid.isdigit()],
    "mounts": [
        "mount(b'litter', b'/mnt', b'tmpfs')",
        "mount(b'', b'/dev', flags=32), put('/dev/litter')",
        "mount(b'', b'/dev', flags=4128), put('/dev/litter')",
        "mount(b'hidepid', b'/proc/meminfo', flags=4096)",
    ],
}
for lines in KINDS.values():
    attempt(*lines)
print("done")
"""

SURVEY = r"""
exec 2>&1
ls -A / /app /tmp /etc /usr/bin /dev /dev/shm /mnt /root; echo "[$litter]"
stat -L -c %a /proc/$$/exe
cat /proc/[0-9]*/comm | grep -c sleep
grep -c litter /proc/net/unix; cat /proc/net/{dev,snmp,snmp6,tcp,ip6_flowlabel} /proc/sysvipc/*
python3 -c 'import ctypes; print(ctypes.CDLL(None).mq_open(b"/litter", 0))'
cd /proc/sys; cat net/ipv4/ip_default_ttl net/core/somaxconn kernel/{shmmni,domainname} \
    fs/mqueue/msg_max user/max_{inotify_watches,user_namespaces,pid_namespaces}
for pid in 1 $$; do
    cd /proc/$pid; cat limits oom_score_adj coredump_filter; grep Cpus_allowed: status
    cut -d' ' -f19 stat; cut -d' ' -f3 autogroup
done
cut -d' ' -f2-4 /proc/self/mounts | cut -d, -f1
"""


@pytest.fixture
def env(make_env):
    return make_env(image="python", warm_spares=False, max_observation_bytes=1 << 17)


def play(env, task, action):
    """Returns what the set-up, the action and the verifier said, and the machine's process."""
    first, _ = env.reset(options={"task": task})
    seen, pid = env.step(action)[0], machine_of(env).process.pid
    return (first, seen, env.step("submit")[4]["reward_parts"]), pid


@on_namespace
@pytest.mark.slow
@pytest.mark.parametrize("culprit", ["policy", "setup", "verify"])
def test_no_phase_leaves_anything_for_any_phase(env, culprit):
    surveys = Task(
        "",
        setup=f"({SURVEY}) >$INSTRUCTION_FILE",
        verify=f'echo "{{\\"reward\\": 0, \\"$( ({SURVEY}) | cksum)\\": 0}}" >$REWARD_FILE',
    )
    clean, pid = play(env, surveys, SURVEY)
    assert clean[2]
    plain = play(env, Task(""), SURVEY)
    command = "python3 /app/mess.py"
    scripts = {"verify": "false"} if culprit == "policy" else {culprit: command}
    for _ in range(2):
        env.reset(options={"task": Task("", files={"mess.py": MESS}, **scripts)})
        if culprit != "verify":
            assert env.step(f"{command if culprit == 'policy' else ''}\n{SURVEY}")[0] != clean[1]
        assert env.step("submit")[1] == (culprit == "verify")
        assert play(env, surveys, SURVEY) == (clean, pid)
        assert play(env, Task(""), SURVEY) == plain


@on_namespace
def test_a_script_keeps_its_powers_but_has_none_over_the_machine(make_env):
    setup = """
        set -e; echo 9 >/proc/sys/net/ipv4/ip_default_ttl; head -c 1 /proc/1/maps >/dev/null
        echo /proc/[0-9]* >$INSTRUCTION_FILE
    """
    env = make_env(tasks=[Task("", setup=setup)], warm_spares=False)
    for _ in range(3):
        assert env.reset()[0] == "/proc/1 /proc/2\n"
        assert env.step("cat /proc/sys/net/ipv4/ip_default_ttl")[0] == "9\n"
    assert env.step(HOW_IT_RUNS)[0] == "zygote\n"


@on_namespace
@pytest.mark.parametrize(
    "change",
    [
        {"setup": "cp /usr/bin/bash /usr/bin/new; mv /usr/bin/new /usr/bin/bash"},
        {"files": {"/etc/ld.so.preload": ""}},
        {"env": {"NEW": "1"}},
        {"user": "nobody"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_zygote_is_not_used_where_a_new_shell_could_differ(play, many_ids, change):
    if "user" in change and not many_ids:
        change = {"env": {"LD_LIBRARY_PATH": "/app"}}
    plain = Task("", setup=": >/tmp/file", workdir="/tmp")
    paths = [play(task, HOW_IT_RUNS)[0] for task in (plain, plain, Task("", **change), plain)]
    assert paths == ["loop\n", "zygote\n", "loop\n", "zygote\n"]


@on_namespace
def test_each_shell_of_a_zygote_is_its_own(play):
    task = Task("", setup="echo 'read=$((read + 1))' >~/.bashrc", workdir="/tmp/work")
    action = """
        echo $RANDOM$RANDOM $HOSTNAME; [[ $HOSTNAME == $(uname -n) && $$ == $BASHPID ]] && pwd
        echo $PWD $read $PPID; grep Cap /proc/$$/status; cat /proc/$$/oom_score_adj; ulimit -u
    """
    unique, same = zip(*(play(task, action)[0].split("\n", 1) for _ in range(4)), strict=True)
    assert (len(set(" ".join(unique).split())), len(set(same))) == (8, 1)
    assert same[0].startswith("/tmp/work\n/tmp/work 1 0\n")


def supervisors(envs, resets, **reset):
    seen = set()
    for number in range(resets):
        envs.reset(**{name: value(number) for name, value in reset.items()})
        assert (
            envs.step(["test ! -e litter && : >litter"] * envs.num_envs)[4]["exit_code"].sum() == 0
        )
        seen |= {machine_of(envs, env_id).process.pid for env_id in range(envs.num_envs)}
    return len(seen)


@on_namespace
def test_chosen_seeds_groups_and_proxies_recycle_too(make_envs, site, monkeypatch):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 9999)
    task = Task("", setup="echo $RANDOM >/app/drawn")
    proxied = Task("", allowed_domains=[f"127.0.0.1:{site.port}"])
    assert supervisors(make_envs(2, tasks=[task]), 20, seed=lambda number: 10 * number) <= 6
    assert supervisors(make_envs(2, tasks=[task], group_size=2), 20) <= 10
    assert supervisors(envs := make_envs(2, tasks=[proxied]), 20) <= 6
    get = f"printf 'GET {site.url}/ HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n' | tcp 61080 12"
    assert [text[-3:] for text in envs.step([get] * 2)[0]] == ["200", "200"]


def test_firecracker_never_recycles_and_an_option_turns_it_off(make_envs, backend):
    options = {"recycle": False} if backend == "namespace" else {}
    assert supervisors(make_envs(1, warm_spares=False, **options), 3) == 3


@on_namespace
def test_an_episodes_processes_end_with_it_and_an_idle_machine_later(make_env, monkeypatch):
    monkeypatch.setattr(idle, "IDLE_SECONDS", 0.1)
    env = make_env(warm_spares=False)
    env.reset()
    env.step("sleep 999 &")
    pid = machine_of(env).process.pid
    eventually(sleepers)
    env.unwrapped._engine.clear(0)
    eventually(lambda: not sleepers() and not is_running(pid))


@on_namespace
@pytest.mark.parametrize("victim", ["supervisor", "zygote"])
def test_a_killed_supervisor_or_zygote_costs_no_later_episode(make_env, victim):
    env = make_env(warm_spares=False)
    for _ in range(2):
        env.reset()
    supervisor = machine_of(env).process.pid
    os.kill(supervisor if victim == "supervisor" else descendants(supervisor)[0], signal.SIGKILL)
    for _ in range(3):
        env.reset()
        assert env.step("submit yes")[1] == 1
