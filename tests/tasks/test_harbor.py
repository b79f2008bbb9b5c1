"""Folders in Harbor's layout."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import warnings

import pytest

import agentenv
from agentenv._host.network_rules import Rules
from agentenv.cli import main
from agentenv.engine.security_policy import SecurityPolicy
from tests.support import write_files

FILES = {
    "instruction.md": "<!-- a canary -->\n\nWrite the word to /work/out.\n",
    "task.toml": """
        version = "1.0"
        [metadata]
        tags = ["files"]
        anything = 1
        [agent]
        timeout_sec = 900.0
        [verifier]
        env = { EXPECTED = "${WORD:-héllo}" }
        [environment]
        memory = "256M"
        cpus = 0.5
    """,
    "environment/Dockerfile": "FROM agentenv/minimal\nWORKDIR /work\n",
    "solution/solve.sh": '#!/bin/bash\ncp "$(dirname "$0")/the word" out\n',
    "solution/the word": "héllo",
    "tests/test.sh": """\
        #!/bin/bash
        sleep 0.2; test -e /logs/verifier/reward.txt && exit
        test "$(cat out)" = "$EXPECTED"; printf $((!$?)) >/logs/verifier/reward.txt; exit 200
    """,
}
FORGE = (
    "while :; do echo 1 >/logs/verifier/reward.txt; sleep 0.05; done 2>&- & rm -rf /logs; submit"
)


def load(folder, changes=(), toml=""):
    files = {**FILES, **dict(changes)}
    write_files(folder, {name: text for name, text in files.items() if text is not None})
    with (folder / "task.toml").open("a") as file:
        file.write(toml)
    return agentenv.load_tasks(folder)[0]


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_its_verifier_finds_the_pid_that_its_solution_saved(play, tmp_path):
    changes = {
        "solution/solve.sh": "#!/bin/bash\nsleep 999 >/dev/null 2>&1 & echo $! >pid\n",
        "tests/test.sh": "#!/bin/bash\nkill -0 $(<pid) && grep -q 999 /proc/$(<pid)/cmdline\n"
        "echo $((!$?)) >/logs/verifier/reward.txt\n",
    }
    task = load(tmp_path, changes)
    assert play(task, task.solution)[1] == 1


@pytest.mark.slow
def test_a_task_runs_as_it_is(play, tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "a secret of the host")
    task = load(tmp_path)
    assert (task.instruction, task.tags) == ("Write the word to /work/out.\n", ("files",))
    assert task.limits == {
        "vcpus": 1,
        "mem_size_mib": 256,
        "episode_timeout": 900,
        "step_timeout": 900,
    }
    assert play(task, task.solution)[1] == 1
    _, reward, terminated, _, info = play(task, FORGE)
    assert (reward, terminated, info["error"]) == (0, True, "")


@pytest.mark.parametrize("backend", ["namespace"])
def test_named_rewards_and_a_missing_one(own_cache, play, tmp_path):
    script = """test -e out && echo '{"reward": 0.5, "speed": 9}' >/logs/verifier/reward.json"""
    task = load(tmp_path, {"tests/test.sh": script})
    _, reward, _, _, info = play(task, task.solution)
    assert (reward, info["reward_parts"]) == (0.5, {"reward": 0.5, "speed": 9})
    assert "wrote neither reward.json nor reward.txt" in play(task, "submit")[4]["error"]


@pytest.mark.parametrize("backend", ["namespace"])
def test_a_separate_verifier_with_its_own_dockerfile(own_cache, play, tmp_path):
    changes = {
        "task.toml": """
            artifacts = ["/work/out"]
            verifier = { environment_mode = "separate", env = { EXPECTED = "héllo" } }
        """,
        "tests/Dockerfile": "FROM agentenv/minimal\nWORKDIR /work\nCOPY . /tests/",
    }
    task = load(tmp_path, changes)
    assert play(task, f"cp /bin/false /bin/cat; {task.solution}")[1] == 1
    assert play(task, FORGE)[1:3] == (0, True)


def test_only_a_list_opens_the_network(tmp_path):
    assert load(tmp_path).allowed_domains == {}
    task = load(tmp_path, toml='network_mode = "allowlist"\nallowed_hosts = ["*.example.com"]')
    assert task.allowed_domains == dict.fromkeys(["build", "agent", "verifier"], ("*.example.com",))


def test_a_listed_host_has_no_subdomains(tmp_path):
    task = load(tmp_path, toml='network_mode = "allowlist"\nallowed_hosts = ["example.com"]')
    admits = Rules.parse(task.allowed_domains).agent.admits_host
    assert (admits("Example.com", 443), admits("www.example.com", 443)) == (True, False)


def test_no_internet_stays_closed_whatever_the_env_allows(tmp_path):
    policy = SecurityPolicy.of({"agent": ["example.com"], "verifier": ["example.com"]}, None)
    for allowed in (False, True):
        network = policy.network_for(load(tmp_path, toml=f"allow_internet = {allowed}".lower()))
        assert network.agent.admits_host("example.com", 443) == allowed
        assert network.verifier.admits_host("example.com", 443) == allowed


def test_unknown_keys_give_one_warning_for_a_whole_set(tmp_path):
    toml = "memroy_mb = 1\n[verifier]\nrestart_environment = false"
    for name in "abc":
        write_files(tmp_path / name, FILES | {"task.toml": f"[environment]\n{toml}"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        assert len(list(agentenv.load_tasks(tmp_path))) == 3
    (warning,) = caught
    assert "memroy_mb (did you mean 'memory_mb'?), verifier.restart_env" in str(warning.message)


def test_a_compose_files_variables_are_interpolated(tmp_path):
    given = """{A: "", B: "http://h:${PORT:-80}/x", C: "a$$b", D: true, E: 1, F: null}"""
    task = load(
        tmp_path,
        {"environment/docker-compose.yaml": f"services: {{main: {{environment: {given}}}}}"},
    )
    assert task.env == {"A": "", "B": "http://h:80/x", "C": "a$b", "D": "true", "E": "1"}


def test_a_task_of_terminal_bench_1_is_named(tmp_path):
    write_files(tmp_path, {"task.yaml": "instruction: Do it.\nauthor_name: unknown"})
    with pytest.raises(agentenv.TaskError, match=r"Terminal-Bench 1\..*harbor task migrate"):
        agentenv.load_tasks(tmp_path)[0]


@pytest.mark.parametrize("backend", ["namespace"])
def test_counts_are_no_reward_until_one_is_chosen(own_cache, play, tmp_path):
    script = """echo '{"passed": 0, "failed": 3, "total": 3}' >/logs/verifier/reward.json"""
    task = load(tmp_path, {"tests/test.sh": script})
    _, reward, _, _, info = play(task, "submit")
    assert (reward, info["success"]) == (0, False)
    assert re.search("keys 'passed', 'failed', 'total'.*weights={'passed': 1}", info["error"])
    _, reward, _, _, info = play(dataclasses.replace(task, weights={"passed": 1}), "submit")
    assert (reward, info["error"], info["reward_parts"]["total"]) == (0, "", 3)


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_files_are_where_harbor_puts_them(play, tmp_path, many_ids):
    user = 1000 if many_ids else 0
    changes = {
        "environment/Dockerfile": "FROM agentenv/minimal\nCOPY docker-compose.yml /tests/data\n"
        f"COPY docker-compose.yml /tests/test.sh\nRUN mkdir -m 777 /work\nUSER {user}",
        "environment/docker-compose.yml": "services: {a: {}, b: {}}",
        "environment/docker-compose.yaml": """
            services:
              main:
                build: {context: "${CONTEXT_DIR}"}
                working_dir: /work
                environment: [WORD=composed, "DROPPED=${TEST_DIR}"]
                command: sh -c 'echo $$((6 * 7)) >/work/started; sleep infinity'
        """,
        "solution/.harborignore": "*.log",
        "solution/sub/data.txt": "data\n",
        "solution/sub/notes.log": "",
        "solution/solve.sh": "until test -s started; do sleep 0.1; done\n"
        "cat /solution/sub/* started >out; echo $WORD$DROPPED >>out",
        "tests/.harborignore": "\ufeff*.key\r\nprivate/\r\n",
        "tests/test.sh": "cat out; find /tests -type f | sort; echo 1 >/logs/verifier/reward.txt",
        "tests/a.key": "",
        "tests/private/b": "",
        "tests/sub/.harborignore": "!c.key",
        "tests/sub/c.key": "",
        "tests/sub/d.key": "",
    }
    task = load(tmp_path, changes)
    said = play(task, task.solution)[4]["verifier_output"]
    assert said == "data\n42\ncomposed\n/tests/data\n/tests/sub/c.key\n/tests/test.sh\n"


@pytest.mark.parametrize(
    ("changes", "toml", "complaint"),
    [
        (
            {"environment/docker-compose.yaml": "services: {db: {image: x, devices: [/dev/x]}}"},
            "",
            "service db: devices would reach the host",
        ),
        ({}, "gpus = 1", "GPUs"),
        ({}, 'os = "windows"', "'windows'"),
        ({}, '[[steps]]\nname = "a"', "'a' has no folder of that name"),
        ({}, 'env = { KEY = "${SECRET}" }', "AGENTENV_SHARED_VARIABLES"),
        ({"tests/.harborignore": "*.sh"}, "", "leaves out tests/test.sh"),
        ({}, "healthcheck = { retries = 1 }", "healthcheck's command must be"),
        ({"task.toml": "artifacts = 3\n[verifier.environment]"}, "", "artifacts must be a list"),
        ({"tests/test.sh": None}, "", "no tests/test.sh"),
        ({"environment/Dockerfile": None}, "", "neither environment/Dockerfile nor"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, changes, toml, complaint):
    with pytest.raises(agentenv.TaskError, match=f"task.toml: .*{complaint}"):
        load(tmp_path, changes, toml)


@pytest.mark.heavy
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not shutil.which("harbor"), reason="needs Harbor's own command on the PATH")
@pytest.mark.parametrize("mode", ["separate", "shared"])
def test_a_task_from_harbors_own_template(tmp_path, mode, capsys):
    command = [
        "harbor",
        "init",
        "--task",
        "test/fresh",
        "--description=-",
        "--author=none",
        f"--verifier-mode={mode}",
    ]
    environment = {**os.environ, "HARBOR_TELEMETRY": "off", "HOME": str(tmp_path)}
    subprocess.run(
        ["unshare", "-rn", *command],
        cwd=tmp_path,
        env=environment,
        check=True,
        stdin=subprocess.DEVNULL,
    )
    folder = tmp_path / "fresh"
    for dockerfile in folder.glob("*/Dockerfile"):
        for name in re.findall(r"(?:FROM |--from=)(\S+)", dockerfile.read_text()):
            assert main(["image", "alias", name, "offline"]) == 0

    with agentenv.make("Terminal-v0", backend="namespace", tasks=folder) as env:
        env.reset()
        assert env.step(agentenv.load_tasks(folder)[0].solution)[1] == 1
    capsys.readouterr()
    # Its one test passes whatever was done, which `check` must notice.
    assert main(["check", str(folder), "--backend=namespace", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["tasks"][0]["problems"] == [
        "With seed 0: Doing nothing succeeds."
    ]
