"""How a Harbor task's Compose files and its task.toml go together."""

import pytest

import agentenv
from agentenv.cli import main
from agentenv.tasks.task import conventions_of
from tests.support import write_files

SEPARATE = "[verifier]\nenvironment_mode = 'separate'\n"
PAY = "\necho 1 >/logs/verifier/reward.txt\n"


@pytest.fixture
def load(tmp_path):
    def load(services, settings="", others=None):
        files = {
            "task.toml": f"schema_version = '1.0'\n{settings}",
            "instruction.md": "Work.\n",
            "environment/Dockerfile": "FROM agentenv/minimal\n",
            "environment/docker-compose.yaml": f"services: {services}",
            "tests/test.sh": PAY,
        }
        return agentenv.load_tasks(write_files(tmp_path / "task", files | (others or {})))[0]

    return load


def verifier(services, script=""):
    return {
        "tests/Dockerfile": "FROM agentenv/minimal\nCOPY --chmod=755 test.sh /tests/\n",
        "tests/docker-compose.yaml": f"services: {services}",
        "tests/test.sh": script + PAY,
    }


def test_the_file_sees_the_tasks_variables_under_harbors_own(load, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "secret")
    settings = "[environment]\nmemory = '1G'\nenv = {A = '${ABSENT:-a}', MEMORY = 'mine'}"
    with pytest.warns(UserWarning, match="host's OF_THE_HOST only if you name it"):
        task = load("{db: {image: x, environment: [A, B=$MEMORY, C=$OF_THE_HOST]}}", settings)
    assert conventions_of(task).containers["db"].env == {"A": "a", "B": "1024M", "C": ""}


def test_a_variable_cannot_pass_a_host_path_off_as_harbors(load):
    with pytest.raises(agentenv.TaskError, match="/etc is outside the task's folder"):
        load("{main: {volumes: ['$HOST_X_PATH:/x']}}", "[environment.env]\nHOST_X_PATH = '/etc'")


@pytest.mark.parametrize(
    ("keys", "image"),
    [
        ("{}", "team/pulled:1"),
        ("{image: 'team/other:1'}", "team/other:1"),
        ("{build: ., image: $MAIN_IMAGE_NAME}", "team/pulled:1"),
    ],
)
def test_the_files_image_goes_before_docker_image_and_its_build_after(load, keys, image):
    assert load(f"{{main: {keys}}}", "[environment]\ndocker_image = 'team/pulled:1'").image == image


def test_sidecars_get_room_where_the_task_states_no_limits(load):
    task = load("{a: {image: x}, b: {image: x, mem_limit: 4g, cpus: 2}}")
    assert task.limits == {"vcpus": 3, "mem_size_mib": 1024 + 1024 + 4096}


def test_each_file_closes_the_network_of_its_own_phase(load):
    closed = "{main: {network_mode: none}}"
    assert load(closed).allowed_domains == {"agent": (), "verifier": ()}
    assert load(closed, SEPARATE, verifier("{}")).allowed_domains == {"agent": ()}
    assert load("{}", SEPARATE, verifier(closed)).allowed_domains == {"verifier": ()}


@pytest.mark.parametrize(
    ("services", "named"),
    [
        ("{db: {image: x}}", "sidecars"),
        ("{main: {volumes: ['./data:/data']}}", "volumes"),
        ("{main: {command: serve}}", "command"),
        ("{main: {cap_drop: [ALL]}}", "cap_drop"),
    ],
)
def test_what_a_verifiers_file_cannot_have_is_refused_by_name(load, services, named):
    with pytest.raises(agentenv.TaskError, match=f"needs {named} for its verifier"):
        load("{}", SEPARATE, verifier(services))


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_verifier_has_the_settings_of_its_own_container(load, play, many_ids):
    user, facts = 7 * many_ids, "echo $(id -u) $PWD $A,$B"
    policys = f"{{main: {{user: '{user}', working_dir: /tmp, environment: [A=a]}}}}"
    hook = "[[verifier.collect]]\ncommand = 'id -u >/tmp/hook'"
    shared = load(policys, hook, {"tests/test.sh": f"{facts} $(cat hook){PAY}"})
    assert play(shared, "submit")[4]["verifier_output"] == f"{user} /tmp a, {user}\n"

    own = f"{{main: {{user: '{2 * user}', working_dir: /new, environment: [B=b]}}}}"
    separate = load(policys, SEPARATE, verifier(own, facts))
    assert play(separate, "submit")[4]["verifier_output"] == f"{2 * user} /new ,b\n"


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_separate_verifier_with_no_image_of_its_own_gets_new_sidecars(load, play):
    services = """
      main:
        volumes: ["data:/data"]
        depends_on: {seed: {condition: service_completed_successfully}}
      seed: {build: ., command: [sh, -c, "echo seeded >/data/word"], volumes: ["data:/data"]}
    \nvolumes: {data: }"""
    script = {"tests/test.sh": f"cat /data/word /tmp/out{PAY}"}
    task = load(services, f"artifacts = ['/tmp/out']\n{SEPARATE}", script)
    info = play(task, "echo changed | tee /data/word >/tmp/out; submit")[4]
    assert info["verifier_output"] == "seeded\nchanged\n"


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("is_internal", [False, True])
def test_an_internal_network_closes_the_proxy_too(load, make_env, site, is_internal):
    services = "{main: {networks: [own]}, a: {build: ., command: sleep 999}}"
    task = load(f"{services}\nnetworks: {{own: {{internal: {is_internal}}}}}")
    env = make_env(tasks=[task], allowed_domains=[f"127.0.0.1:{site.port}"], warm_spares=False)
    env.reset()
    for port, target in [(site.port, "/direct"), ("${http_proxy##*:}", f"{site.url}/proxied")]:
        request = f"GET {target} HTTP/1.0\\r\\nHost: x\\r\\n\\r\\n"
        env.step(f"(exec 3<>/dev/tcp/127.0.0.1/{port} && printf '{request}' >&3 && cat <&3)")
    assert site.requests == ([] if is_internal else ["/direct", "/proxied"])


@pytest.mark.parametrize("backend", ["namespace"])
def test_the_images_health_check_is_awaited_for_the_files_command(load, play):
    image = "FROM agentenv/minimal\nHEALTHCHECK CMD echo checked >/tmp/mark\n"
    task = load("{main: {command: sleep 999}}", "", {"environment/Dockerfile": image})
    assert play(task, "cat /tmp/mark")[0] == "checked\n"


def test_check_minds_a_sidecars_data_but_not_its_caches(load, tmp_path, capsys):
    noise = "echo $$SRANDOM | tee /data /.cache /__pycache__/a.pyc"
    command = f"[bash, -c, 'mkdir /__pycache__; {noise}; sleep 999']"
    load(f"{{a: {{build: ., command: {command}, healthcheck: {{test: test -s /*/a.pyc}}}}}}")
    main(["check", str(tmp_path / "task"), "--quick", "--backend=namespace"])
    assert "different starts, in a:/data\n" in capsys.readouterr().out
