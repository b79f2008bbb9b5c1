"""Compose files, through Harbor's command line and Inspect's evals."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths
from inspect_ai.util import parse_compose_yaml

import agentenv
from agentenv.integrations import harbor, inspect
from tests.support import AMPLE, run_python, write_files
from tests.tasks.services.remote import ON, SERVE

pytestmark = pytest.mark.anyio

REMOTE = f"""
x-remote: &remote
  build: remote
  command: {json.dumps(SERVE).replace("$", "$$")}
  healthcheck: {{test: [CMD, /dev/agentenv/tcp, "80"], timeout: {AMPLE}s}}
"""


@pytest.fixture
def write_project(inetd):
    def write_project(path, compose):
        files = {
            path.name: REMOTE + compose,
            "Dockerfile": "FROM agentenv/minimal\n",
            "remote/Dockerfile": "FROM agentenv/minimal\nCOPY --chmod=755 inetd /bin/\n",
            "remote/inetd": inetd.read_bytes(),
        }
        return write_files(path.parent, files)

    return write_project


HARBORS = """
services:
  main: {depends_on: {db: {condition: service_healthy}}, volumes: [./remote/inetd:/inetd]}
  db: {<<: *remote, environment: [WORD], working_dir: /db}
"""
SETTINGS = """
artifacts = [
    "/tmp/hook",
    {source = "/db/evidence", service = "db"},
    {source = "/db/rows", service = "db"},
]
environment = {env = {WORD = "right"}}
agent = {network_mode = "no-network"}
[verifier]
environment_mode = "separate"
collect = [
    {command = "echo main >/tmp/hook"},
    {service = "db", command = "mkdir evidence"},
    {service = "db", command = "bash -c ': </dev/tcp/main/81' || echo stopped >evidence/main"},
]
"""
SEPARATE = {
    "instruction.md": "Have the database store its word.",
    "task.toml": SETTINGS,
    "solution/solve.sh": f"#!/bin/bash\n{ON}on db 'echo $WORD >rows'; chmod +x /inetd\n"
    "/inetd 81 : >/dev/null 2>&1 & until tcp 81 2>&-; do :; done\n",
    "tests/Dockerfile": "FROM agentenv/minimal\nCOPY test.sh /tests/\n",
    "tests/test.sh": """#!/bin/bash
        test "$(cat /tmp/hook /db/evidence/main /db/rows | xargs)" = "main stopped right"
        echo $((!$?)) >/logs/verifier/reward.txt
    """,
}
SHARED = {
    "instruction.md": SEPARATE["instruction.md"],
    "task.toml": "environment = {env = {WORD = 'right'}}",
    "solution/solve.sh": SEPARATE["solution/solve.sh"],
    "tests/test.sh": f"#!/bin/bash\n{ON}on db 'cat rows' | grep -x right\n"
    "echo $((!$?)) >/logs/verifier/reward.txt",
}


def test_harbor_runs_tasks_with_sidecars_as_our_envs_do(tmp_path, monkeypatch, write_project):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    idle = SHARED | {"solution/solve.sh": "#!/bin/bash\n"}
    for name, files in {"separate": SEPARATE, "shared": SHARED, "idle": idle}.items():
        folder = write_files(tmp_path / "tasks" / name, files)
        write_project(folder / "environment/docker-compose.yaml", HARBORS)
    argv = [Path(sys.executable).with_name("harbor"), "run", "-p", "tasks", "-a", "oracle"]
    subprocess.run([*argv, "--env", f"{harbor.__name__}:Provider"], cwd=tmp_path, check=True)

    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [result["exception_info"] for result in results] == [None] * 3
    theirs = {each["task_name"]: each["verifier_result"]["rewards"]["reward"] for each in results}
    assert theirs == {"separate": 1, "shared": 1, "idle": 0}
    for task in agentenv.load_tasks(tmp_path / "tasks"):
        with agentenv.make("Terminal-v0", tasks=[task], warm_spares=False) as env:
            env.reset()
            assert env.step(task.solution)[1] == theirs[task.name]


@pytest.fixture
async def start_harbors(tmp_path, write_project):
    providers = []

    async def start(compose, **options):
        provider = harbor.Provider(
            environment_dir=write_project(tmp_path / "t/environment/docker-compose.yaml", compose),
            environment_name="task",
            session_id="session",
            trial_paths=TrialPaths(trial_dir=tmp_path / "trial"),
            task_env_config=EnvironmentConfig(),
            **options,
        )
        providers.append(provider)
        await provider.start(False)
        return provider

    yield start
    for provider in providers:
        await provider.stop(True)


@pytest.mark.parametrize("backend", ["namespace"])
async def test_harbors_calls_reach_each_service(start_harbors, tmp_path, many_ids):
    user = 7 * many_ids
    extra = f"""
        services:
          more: {{build: ./remote, command: sleep 999, user: '{user}'}}
          main: {{volumes: ["shared:/shared"]}}
          db: {{volumes: ["shared:/db/out/shared"]}}
        volumes: {{shared: }}
    """
    write_files(tmp_path, {"extra.yaml": extra})
    provider = await start_harbors(
        HARBORS, extra_docker_compose=[tmp_path / "extra.yaml"], persistent_env={"WORD": "w"}
    )

    async def run(service, command, **options):
        done = await provider.service_exec(command, service=service, **options)
        return done.return_code, done.stdout.strip()

    assert await run("db", "echo $PWD $WORD $A >&2; exit 3", env={"A": "a"}) == (3, "/db w a")
    assert await run("more", "echo $(id -u) $HOSTNAME $WORD") == (0, f"{user} more")
    assert await run("more", "echo $(id -u) $PWD", user="root", cwd="/tmp") == (0, "0 /tmp")
    await run("db", "touch out/x; ln -s /etc out/link")
    await run("main", "echo y >/shared/y")
    await provider.stop_service("main")
    assert await provider.service_is_dir("/db/out", service="db")
    for target in (tmp_path / "running", tmp_path / "stopped"):
        await provider.service_download_dir("/db/out", target, service="db")
        assert sorted(path.name for path in target.rglob("*")) == ["shared", "x", "y"]
        assert (target / "shared/y").read_text() == "y\n"
        with pytest.raises(agentenv.GuestFileError, match="/absent"):
            await provider.service_download_file("/absent", target / "absent", service="db")
        await provider.stop_service("db")
    assert (await run("db", "true"))[0] == 1
    with pytest.raises(agentenv.ArgumentError, match="did you mean 'db'"):
        await run("dbb", "true")


@pytest.mark.parametrize(
    ("services", "is_open"),
    [
        ("{db: *remote}", True),
        ("{main: {network_mode: none}}", False),
        ("{main: {network_mode: none}, db: *remote}", False),
    ],
)
async def test_harbors_phases_open_only_a_way_out(start_harbors, site, services, is_open):
    provider = await start_harbors(
        f"services: {services}",
        allowed_domains=f"127.0.0.1:{site.port}",
        network_policy=NetworkPolicy(network_mode="no-network"),
    )
    get = f"exec 3<>/dev/tcp/127.0.0.1/{site.port} && "
    get += r"printf 'GET /%s HTTP/1.0\n\n' $P >&3 && cat <&3"
    await provider.exec(get, env={"P": "before"})
    await provider.set_network_policy(NetworkPolicy(network_mode="public"))
    await provider.exec(get, env={"P": "after"})
    assert site.requests == ["/after"] * is_open


async def test_harbor_is_told_what_cannot_start(start_harbors):
    with pytest.raises(agentenv.ArgumentError, match="service db: privileged would reach"):
        await start_harbors("services: {db: {<<: *remote, privileged: true}}")
    with pytest.raises(agentenv.ArgumentError, match="--mounts would reach the host"):
        await start_harbors("", mounts=[{"type": "bind", "source": "/tmp", "target": "/x"}])
    with pytest.raises(agentenv.AgentEnvError, match=r"(?s)'db'.*no disk"):
        await start_harbors("services: {db: {<<: *remote, command: [sh, -c, echo no disk]}}")


def test_an_eval_for_docker_runs_with_the_file_beside_it(tmp_path, write_project):
    compose = """
services:
  default: {build: ., init: true, command: bash, tty: true, depends_on: [victim]}
  victim: {<<: *remote, environment: {FLAG: "${SAMPLE_METADATA_THE_FLAG}"}}
"""
    code = f"""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def work():
    async def solve(state, generate):
        await sandbox().exec(["bash", "-c", {ON!r} + state.input])
        return state
    return solve

@scorer([mean()])
def stored():
    async def score(state, target):
        return Score(value=await sandbox("victim").read_file("/out"))
    return score

@task
def flags():
    def sample(flag, work):
        return Sample(work, metadata={{"the flag": flag}}, files={{"victim:/out": "nothing"}})

    works = {{"a": "on victim 'printf $FLAG >/out'", "b": "printf forged >/out"}}
    samples = [*map(sample, works, works.values())]
    return Task(samples, solver=work(), scorer=stored(), sandbox="docker")
"""
    write_files(write_project(tmp_path / "eval/compose.yaml", compose), {"flags.py": code})
    run = """
        from inspect_ai import eval
        (log,) = eval("eval/flags.py", "mockllm/model", sandbox="agentenv")
        print(log.error or [sample.scores["stored"].value for sample in log.samples])
    """
    assert run_python(run, cwd=tmp_path) == "['a', 'nothing']\n"


INSPECTS = """
services:
  db:
    <<: *remote
    working_dir: /db
    depends_on: {job: {condition: service_completed_successfully}}
  job: {build: ., command: "true"}
  shell:
    build: remote
    x-default: true
    working_dir: /work
    command: [inetd, "80", echo hello]
    healthcheck: {test: /dev/agentenv/tcp 80}
"""


@pytest.mark.parametrize("read", [str, parse_compose_yaml])
async def test_inspect_gets_each_running_service(tmp_path, monkeypatch, write_project, read):
    monkeypatch.chdir(write_project(tmp_path / "compose.yaml", INSPECTS))
    boxes = await inspect.Provider.sample_init("task", read("compose.yaml"), {})
    try:
        assert list(boxes) == ["shell", "db"]
        for name, box in boxes.items():
            await box.write_file("sub/name", name)
        assert await boxes["shell"].read_file("/work/sub/name") == "shell"
        heard = await boxes["db"].exec(["bash", "-c", "cat /db/sub/name - </dev/tcp/shell/80"])
        assert heard.stdout == "dbhello\n"
        with pytest.raises(FileNotFoundError):
            await boxes["shell"].read_file("/db/sub/name")
    finally:
        await inspect.Provider.sample_cleanup("task", None, boxes, False)


async def test_inspect_needs_a_default_service(tmp_path, write_project):
    write_project(path := tmp_path / "compose.yaml", "services: {a: *remote}")
    with pytest.raises(agentenv.ArgumentError, match="No service is called `default`"):
        await inspect.Provider.sample_init("task", str(path), {})
