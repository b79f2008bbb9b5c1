"""Services with images of their own."""

import pytest

import agentenv
from agentenv import Task
from agentenv.machines.provisioning import snapshot_cache
from tests.support import AMPLE, BRIEFLY, name_for_loopback, write_files
from tests.tasks.services.remote import ON, SERVE

NET_RAW = 13

on_namespace = pytest.mark.parametrize("backend", ["namespace"])
pytestmark = pytest.mark.slow_when_emulated


@pytest.fixture
def sidecar(inetd):
    def sidecar(**settings):
        files = {"/bin/inetd": inetd, **settings.pop("files", {})}
        usual = {"image": "minimal", "command": SERVE, "health": "/dev/agentenv/tcp 80"}
        return {**usual, "files": files, "timeout": AMPLE, **settings}

    return sidecar


@pytest.mark.heavy_when_emulated
def test_each_has_its_own_root_processes_and_address(play, sidecar):
    services = {"a": sidecar(env={"WHO": "first"}, files={"/secret": "x"}), "b": sidecar()}
    task = Task("", services=services, verify=ON + 'test "$(on b "cat /work")" = done')
    actions = [
        "on a 'echo $WHO $(</proc/sys/kernel/hostname) $(</proc/1/comm); ls /secret'",
        "on b 'ls /secret 2>&- || echo none; echo done >/work; read </dev/tcp/a/1'",
        "grep -l inetd /proc/*/comm; ls /secret /work /proc/*/root/secret 2>&-",
        "kill -9 -1 2>&-; on a 'echo alive'; tcp 80 2>&-",
    ]
    output, reward, *_ = play(task, ON + "; ".join(actions) + "; submit")
    assert output.startswith("first a inetd\n/secret\nnone\n")
    assert output.endswith("/dev/tcp/a/1: Connection refused\nalive\n")
    assert reward == 1


@pytest.mark.heavy_when_emulated
def test_a_sidecar_has_no_way_to_the_verifier_or_the_kernel(play, sidecar):
    look = "cat /tests/key /proc/*/root/tests/key; grep -l marker /proc/*/cmdline; "
    look += "echo 1 >/proc/sys/kernel/shmmax; mknod /disk b 8 0; echo end"
    task = Task(
        "",
        services={"a": sidecar()},
        tests={"key": "the secret"},
        verify=ON + f"(exec -a 'mark''er' sleep 99) & on a '{look.replace('marker', 'marke[r]')}'",
    )
    output = play(task, "submit")[4]["verifier_output"]
    assert ("the secret" in output, "cmdline" in output, output[-4:]) == (False, False, "end\n")
    assert "Read-only file system" in output
    assert "Operation not permitted" in output


@pytest.mark.heavy_when_emulated
def test_the_policy_cannot_answer_to_a_sidecars_name(play, sidecar, inetd):
    task = Task(
        "",
        files={"/bin/inetd": inetd},
        services={"a": sidecar()},
        verify=ON + 'test "$(on a "cat /work")" = done',
    )
    forge = "inetd 80 'read; echo done' & until tcp 80 2>&-; do :; done; "
    forge += (
        "echo 127.0.0.1 a >>/etc/hosts; on a 'cat /work'; grep CapEff /proc/self/status; submit"
    )
    output, reward, _, _, info = play(task, ON + forge)
    *_, answer, _, capabilities = output.split()
    assert (answer, int(capabilities, 16) >> NET_RAW & 1, reward) == ("done", 0, 0)
    assert "Not taken from the policy: /etc/hosts." in info["reward_reason"]


@pytest.mark.heavy_when_emulated
def test_one_that_the_policy_crashes_gives_a_failure(play, sidecar):
    shell = ["/bin/bash", "-c", 'trap "exit 3" TERM; "$@" & wait', "-", *SERVE]
    task = Task("", services={"a": sidecar(command=shell)}, verify=ON + "on a : || exit 126; false")
    crash = "on a 'kill 1'; while on a :; do :; done 2>&-; submit"
    _, reward, terminated, _, info = play(task, ON + crash)
    assert (reward, terminated, info["error"]) == (0, True, "")
    assert "Grading works on an untouched start" in info["reward_reason"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": "echo no licence; exit 3"}, r"'db' exited with status 3.*\nno licence"),
        ({"command": "echo forked", "health": ""}, r"'db' exited with status 0.*\nforked"),
        ({"command": ["/bin/absent"]}, r"'db' exited with status 127.*\n.*/bin/absent: No such"),
        ({"user": "ghost"}, r"'db' exited .*\n.*ghost: the image has no such account"),
        (
            {"command": "echo starting; sleep 999", "health": "false", "timeout": 4 * BRIEFLY},
            r"'db' timed out after .* s, and was never healthy:\nstarting",
        ),
    ],
    ids=["exits", "daemon", "no program", "no user", "unhealthy"],
)
@on_namespace
def test_one_that_does_not_start_is_named_with_its_output(make_env, sidecar, settings, message):
    env = make_env(tasks=[Task("", services={"db": sidecar(**settings)})], warm_spares=False)
    with pytest.raises(agentenv.TaskError, match=message):
        env.reset()


def test_resets_are_clean_and_groups_and_forks_start_equal(make_envs, sidecar):
    task = Task(
        "",
        prepare="echo once >/prepared",
        services={
            "a": sidecar(),
            "app": {
                "command": ON + "on a 'echo up' >/new; mv /new $LOG",
                "env": {"LOG": "/up"},
                "health": "test -s /up",
            },
        },
        setup=ON + "on a 'head -c8 /dev/urandom | base64 >/key; rm /bin/wc'",
    )
    envs = make_envs(2, tasks=[task], group_size=2, warm_spares=False)
    look = ON + "cat /prepared /up; on a 'cat /key /mark 2>&-; type -p wc'"
    envs.reset(seed=1)
    first, second = envs.step([look] * 2)[0]
    assert first == second
    assert first.split()[:2] == ["once", "up"]
    assert len(first.split()) == 3

    envs.step([ON + "on a 'echo changed >/mark'", ":"])
    assert envs.step([look] * 2)[0] == (first + "changed\n", first)
    envs.fork(0, [1])
    assert envs.step([look] * 2)[0] == (first + "changed\n",) * 2
    envs.reset(seed=2)
    assert len(envs.step([look] * 2)[0][0].split()) == 3


@on_namespace
def test_a_sidecars_shared_files_outlast_forks_and_spills(make_envs, sidecar, monkeypatch):
    setup = ON + "on a 'mkdir /new; echo $SRANDOM >/new/file; rm /bin/wc'"
    task = Task("", services={"a": sidecar()}, setup=setup)
    for share in (0.1, 1e-9):
        monkeypatch.setattr(snapshot_cache, "MEMORY_SHARE", share)
        envs = make_envs(3, tasks=[task], group_size=3, warm_spares=False, copy_on_write=True)
        envs.reset()
        envs.step([ON + "on a 'echo own >/new/own'", ON, ON])
        envs.fork(0, [1])
        outputs = envs.step(["on a 'cat /new/*; type -p wc'"] * 3)[0]
        assert outputs == (f"{int(outputs[2])}\nown\n",) * 2 + outputs[2:]
        envs.close()


@on_namespace
def test_files_are_each_sidecars_own(play, sidecar, tmp_path):
    (path := tmp_path / "file").write_text("old\n")
    files = {f"/etc/{number}": path for number in range(70)}
    task = Task("", services={name: sidecar(files=files) for name in "ab"})
    output = play(task, ON + "on a 'sed -i s/old/new/ /etc/0; cat /etc/[01]'; on b 'cat /etc/0'")[0]
    assert output == "new\nold\nold\n"


@on_namespace
def test_dense_grading_sees_the_sidecar_and_a_dead_one_stays_dead(play, sidecar):
    shell = ["/bin/bash", "-c", 'trap exit TERM; "$@" & wait', "-", *SERVE]
    verify = ON + 'test "$(on a "cat /work")" = done'
    task = Task("", services={"a": sidecar(command=shell)}, verify=verify, dense=True)
    work, crash = ON + "on a 'echo done >/work'", "on a 'kill 1'; while on a :; do :; done"
    assert [play(task, work)[1], play(task, work, crash)[1]] == [1, -1]


@on_namespace
def test_the_machines_quotas_hold_for_a_sidecar(play, sidecar):
    task = Task("", services={"a": sidecar()}, limits={"mem_size_mib": 128})
    fill = "on a 'head -c 100M /dev/zero >/big; stat -c %s /big; rm /big'"
    assert int(play(task, ON + fill)[0].split()[-1]) <= 64 << 20


@on_namespace
def test_a_sidecar_has_the_policys_network(play, sidecar, site, monkeypatch):
    name_for_loopback(monkeypatch)
    allowed = {"agent": [f"a.example:{site.port}", "127.0.0.1"], "verifier": ["b.example"]}
    task = Task("", services={"a": sidecar()}, allowed_domains=allowed)
    ask = f"for name in a b; do exec 4<>/dev/tcp/$name.example/{site.port} && "
    ask += 'echo -e "GET /$name HTTP/1.0\\n" >&4 && head -1 <&4; done 2>&-'
    assert "404" in play(task, ON + f"on a '{ask}'; echo $no_proxy")[0]
    assert set(site.requests) == {"/a"}


@on_namespace
def test_a_task_file_names_an_image_beside_it(tmp_path, play, inetd):
    files = {
        "db/Dockerfile": "FROM agentenv/minimal\nCOPY inetd /bin/\nENV A=b\nWORKDIR /srv\n"
        'ENTRYPOINT ["/bin/bash", "/bin/start"]\nCMD ["80"]\n',
        "db/inetd": inetd.read_bytes(),
        "start": "chmod +x /bin/inetd; exec inetd $1 'read; echo $A $PWD'",
        "task.toml": """
            instruction = ""
            [services.db]
            image = "./db"
            files = {"/bin/start" = {from = "start"}}
        """,
    }
    (task,) = agentenv.load_tasks(write_files(tmp_path, files) / "task.toml")
    assert play(task, ON + "on db :")[0] == "b /srv\n"


@pytest.mark.parametrize(
    ("services", "message"),
    [
        ({"a": {}}, "services.a has no command, and no image"),
        ({"a": {"command": "x", "files": {"/a": ""}}}, "services.a has no image"),
        ({"a": {"image": "x", "files": {"a": ""}}}, "services.a.files must be absolute"),
        ({"a": {"image": "x", "environment": {}}}, "Unknown key 'environment' in services.a"),
        ({"main": {"image": "x"}}, "'main' names the policy's container"),
        ({f"a{n}": {"image": "x"} for n in range(17)}, "More than 16"),
    ],
)
def test_a_bad_declaration_is_refused(services, message):
    with pytest.raises(agentenv.ArgumentError, match=message):
        Task("", services=services)
