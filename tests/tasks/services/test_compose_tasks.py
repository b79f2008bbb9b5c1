"""Harbor tasks with a Compose file, on the default image."""

import json
import textwrap

import pytest

import agentenv
from tests.support import AMPLE, write_files
from tests.tasks.services.remote import ON, SERVE

pytestmark = pytest.mark.parametrize("backend", ["namespace"])

ANCHOR = f"""
x-remote: &remote
  build: remote
  command: {json.dumps(SERVE).replace("$", "$$")}
  healthcheck: {{test: [CMD, /dev/agentenv/tcp, "80"], timeout: {AMPLE}s}}
"""
REMOTE = "FROM agentenv/minimal\nCOPY --chmod=755 inetd /bin/\nCOPY site /site\n"


@pytest.fixture
def load(tmp_path, inetd):
    def load(compose, settings="", test="true", **others):
        files = {
            "task.toml": f"schema_version = '1.0'\n{textwrap.dedent(settings)}",
            "instruction.md": "Work.\n",
            "environment/Dockerfile": "FROM agentenv/minimal\n",
            "environment/docker-compose.yaml": ANCHOR + textwrap.dedent(compose),
            "environment/remote/Dockerfile": REMOTE,
            "environment/remote/inetd": inetd.read_bytes(),
            "environment/remote/site/index": "from the image\n",
            "tests/test.sh": f"{ON}\n({test}); echo $(($? == 0)) >/logs/verifier/reward.txt\n",
        }
        (task,) = agentenv.load_tasks(write_files(tmp_path / "task", files | others))
        return task

    return load


def test_services_start_after_what_they_need(load, play):
    task = load("""
        services:
          main:
            command: [sh, -c, 'cat /shared/order >/seen; sleep infinity']
            healthcheck: {test: test -s /seen}
            depends_on: {seed: {condition: service_completed_successfully}}
            volumes: ["shared:/shared:ro"]
          seed:
            build: remote
            entrypoint: [bash, -c]
            command: ['exec 3<>/dev/tcp/store/80 && echo "echo $$WORD" >&3 && cat <&3 >/out/order']
            environment: {WORD: "${ABSENT:-seeded}"}
            depends_on: {db: {condition: service_healthy}}
            volumes: ["shared:/out"]
          db:
            <<: *remote
            entrypoint: [bash, -c, 'sleep 0.2; exec "$$@"', "-"]
            networks: {default: {aliases: [store]}}
        volumes: {shared: }
    """)
    output = play(task, "cat /seen; touch /shared/x")[0]
    assert output == "seeded\ntouch: cannot touch '/shared/x': Read-only file system\n"


def test_volumes_are_shared_and_filled_as_in_docker(load, make_envs):
    task = load(
        """
        services:
          main:
            volumes: ["site:/www", "./notes:/notes"]
            tmpfs: [/home]
          a:
            <<: *remote
            volumes:
              - site:/site:ro
              - own:/own
              - ./notes/one:/etc/one:ro
              - ${HOST_AGENT_LOGS_PATH}:/l
          b:
            <<: *remote
            read_only: true
            tmpfs: ["/run/b:size=8k", "/run/c:exec"]
            shm_size: 1m
            volumes: ["own:/theirs"]
        volumes: {site: , own: }
        """,
        **{"environment/notes/one": "bound\n"},
    )
    envs = make_envs(2, tasks=[task], warm_spares=False)
    envs.reset()
    work = "echo new >/www/new; rm -rf /www/index /www/x; mv /www /w 2>&- || echo pinned; "
    work += (
        "on b 'echo b >/theirs/file; touch /x; head -c 2M /dev/zero >/dev/shm/x'; "
        "on b 'for x in /run/[bc]; do echo echo ran >$x/a; chmod +x $x/a; $x/a; done'; "
        "on b 'head -c 9k /dev/zero >/run/b/big'"
    )
    assert envs.step(["cat /www/index /notes/one"] * 2)[0][0] == "from the image\nbound\n"
    output = envs.step([ON + work, ":"])[0][0]
    assert [line.split(": ")[-1] for line in output.splitlines()] == [
        "pinned",
        "Read-only file system",
        "No space left on device",
        "Permission denied",
        "ran",
        "No space left on device",
    ]
    envs.fork(0, [1])
    look = "on a 'ls /site; cat /own/file /etc/one; echo log >/l/a; touch /site/x 2>&- || echo ro'"
    outputs = envs.step([f"{ON}{look}; cat /logs/agent/a"] * 2)[0]
    assert outputs == ("new\nb\nbound\nro\nlog\n",) * 2


def test_only_containers_of_one_network_reach_each_other(load, play):
    task = load("""
        services:
          main: {extra_hosts: ["known:10.9.8.7"]}
          front: {<<: *remote, networks: [default, back]}
          db: {<<: *remote, networks: {back: {ipv4_address: 10.5.0.9}}}
          beside:
            build: remote
            command: [/bin/inetd, "81", echo beside]
            network_mode: service:main
        networks: {back: {internal: true}}
    """)
    tries = "on db :; on 10.5.0.9 :; on known :; cat </dev/tcp/127.0.0.1/81; "
    tries += """on front 'cat </dev/tcp/main/81; for to in db 10.5.0.9; do """
    tries += """exec 3<>/dev/tcp/$to/80; echo "echo $to" >&3; cat <&3; done'"""
    lines = play(task, ON + tries)[0].splitlines()
    assert "db: Name or service not known" in lines[0]
    assert [line for line in lines if "/dev/tcp/" in line][1:] == [
        f"bash: /dev/tcp/{host}/80: Network is unreachable" for host in ("10.5.0.9", "known")
    ]
    assert lines[-4:] == ["beside", "beside", "db", "10.5.0.9"]


def test_a_process_gets_its_settings(load, play, many_ids):
    task = load(f"""
        services:
          main: {{cap_drop: [CHOWN], security_opt: [no-new-privileges]}}
          a:
            <<: *remote
            init: true
            restart: on-failure
            hostname: box
            working_dir: /new
            cap_drop: [ALL]
            sysctls: {{net.core.somaxconn: 77}}
            user: "{65534 if many_ids else 0}"
    """)
    facts = "echo $HOSTNAME $PWD $(id -u) $(</proc/1/comm) $(</proc/sys/net/core/somaxconn)"
    facts += '; test $HOME = /root -a $UID = 0 -o $HOME != /root -a $UID != 0 || echo "wrong home"'
    actions = [
        f"on a '{facts}; grep CapBnd /proc/self/status'",
        "grep -E 'NoNew|CapBnd' /proc/self/status",
        "on a 'kill $PPID'; until on a 'echo back' 2>&-; do sleep 0.05; done | tail -1",
    ]
    words = play(task, ON + "; ".join(actions))[0].split()
    assert words[:7] == ["box", "/new", str(65534 * many_ids), "init", "77", "CapBnd:", "0" * 16]
    assert (int(words[8], 16) & 3, words[9:]) == (2, ["NoNewPrivs:", "1", "back"])


def test_restarts_end_at_their_limit(load, backend):
    task = load("""
        services:
          a:
            build: remote
            command: [bash, -c, 'echo -n x >>/runs; cat /runs; echo; false']
            healthcheck: {test: "false", start_period: 1h}
            restart: on-failure:2
    """)
    with (
        agentenv.make("Terminal-v0", tasks=[task], backend="namespace", warm_spares=False) as env,
        pytest.raises(agentenv.TaskError, match=r"'a' exited.*\nx\nxx\nxxx(\n|$)"),
    ):
        env.reset()


EVIDENCE = """
    artifacts = [
        {source = "/app/out", exclude = ["*.tmp"]},
        {source = "/evidence", service = "db", exclude = ["private"]},
        {source = "/data/kept", service = "db"},
    ]
    [verifier]
    environment_mode = "separate"
    collect = [
        {command = "mkdir -p /app/out; echo main >/app/out/hook; touch /app/out/a.tmp"},
        {service = "db", command = "mkdir -p /evidence/private; cat /rows >/evidence/dump"},
        {service = "db", command = "echo >/dev/tcp/main/81 || touch /evidence/stopped"},
        {service = "db", command = "exit 9"},
    ]
"""


def test_a_separate_verifier_gets_what_hooks_collect_in_sidecars(load, play, inetd):
    check = "find /app/out /evidence /data -type f | sort; cat /data/kept; "
    check += "grep -qx right /evidence/dump"
    task = load(
        """
        services:
          main: {volumes: ["data:/d", "./remote/inetd:/inetd"]}
          db: {<<: *remote, volumes: ["data:/data"]}
        volumes: {data: }
        """,
        EVIDENCE,
        check,
    )
    serve = "chmod +x /inetd; /inetd 81 : & until tcp 81 2>&-; do :; done; echo shared >/d/kept; "
    forge = "mkdir /evidence; echo right >/evidence/dump; "
    assert play(task, f"{ON}{forge}on db 'echo wrong >/rows'; submit")[1] == 0
    _, reward, _, _, info = play(task, f"{ON}{serve}on db 'echo right >/rows'; submit")
    files = ["/app/out/hook", "/data/kept", "/evidence/dump", "/evidence/stopped", "shared"]
    assert (reward, info["verifier_output"].split()) == (1, files)


def test_a_shared_verifier_runs_after_the_hooks_and_mcp_servers_are_named(load, play):
    settings = """
        [[verifier.collect]]
        service = "db"
        command = "echo collected >/done"
        [[environment.mcp_servers]]
        name = "tools"
        transport = "streamable-http"
        url = "http://db:80/mcp"
    """
    task = load("services: {db: *remote}", settings, "on db 'cat /done' | grep collected")
    assert task.instruction.endswith("MCP servers:\n- tools (streamable-http): http://db:80/mcp\n")
    assert play(task, "submit")[1] == 1


def test_the_machine_has_room_for_its_sidecars(load, backend):
    compose = "services: {a: *remote, b: {<<: *remote, mem_limit: 100m, cpus: 0.5}}"
    task = load(compose, "[environment]\ncpus = 1\nmemory_mb = 512")
    assert (task.limits["vcpus"], task.limits["mem_size_mib"]) == (2, 512 + 1024 + 100)


@pytest.mark.parametrize(
    ("compose", "settings", "message"),
    [
        ("services: {a: {<<: *remote, privileged: true}}", "", "service a: privileged"),
        ("services: {main: {network_mode: host}}", "", "service main: network_mode"),
        ("services: {main: {volumes: ['/etc:/host']}}", "", "service main: volumes.*/etc"),
        ("services: {main: {read_only: true}}", "", "policy's container cannot have read_only"),
        ("services: {main: {tmpfs: '/a:size=1m'}}", "", "cannot have a tmpfs with options"),
        ("services: {a: {build: .., command: x}}", "", "'a' has no image"),
        ("services: {}", "[[verifier.collect]]\nservice = 'db'\ncommand = 'x'", "service 'db'"),
        (
            "services: {a: {<<: *remote, volumes: ['${HOST_VERIFIER_LOGS_PATH}:/l']}}",
            "",
            "HOST_VERIFIER_LOGS_PATH",
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(load, backend, compose, settings, message):
    with pytest.raises(agentenv.AgentEnvError, match=message):
        load(compose, settings)
