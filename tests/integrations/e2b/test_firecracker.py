"""What only microVMs can do: their snapshots keep processes."""

import pytest
from e2b import Sandbox, Template, wait_for_file

from tests.support import eventually

pytestmark = [
    pytest.mark.firecracker,
    pytest.mark.isolated,
    pytest.mark.heavy,
    pytest.mark.parametrize("nodes", ["host"], indirect=True),
]

PATIENT = {"request_timeout": 600}
COUNTER = "n=0; while read line; do echo $((++n)); done"


@pytest.fixture
def start(start_server, tmp_path):
    def start(base):
        (aliases := tmp_path / "aliases.toml").write_text(f'base = "agentenv/{base}"')
        (sizes := tmp_path / "vm.toml").write_text("mem_size_mib = 256")
        env = {"AGENTENV_ALIASES": str(aliases)}
        return start_server("--warm", 0, "--vm-config", sizes, backend="firecracker", env=env)

    return start


def counts_to(sandbox, pid, number):
    listener = sandbox.commands.connect(pid, timeout=0)
    sandbox.commands.send_stdin(pid, "\n")
    printed = (line for stdout, _, _ in listener for line in stdout.split())
    reached = next(int(line) for line in printed if int(line) >= number)
    listener.disconnect()
    return reached == number


@pytest.mark.timeout(900)
def test_processes_go_on_in_a_fork_and_after_the_server_was_killed(start):
    server = start("minimal")
    parent = Sandbox.create(timeout=900, **PATIENT)
    pid = parent.commands.run(COUNTER, background=True, stdin=True, timeout=0).pid
    assert counts_to(parent, pid, 1)
    (fork,) = parent.fork(**PATIENT)
    assert [counts_to(each, pid, n) for each, n in ((fork, 2), (fork, 3), (parent, 2))] == [
        True
    ] * 3
    fork.pause(**PATIENT)
    server.stop(is_killed=True)

    start("minimal")
    assert counts_to(Sandbox.connect(fork.sandbox_id, **PATIENT), pid, 4)


@pytest.mark.timeout(1800)
def test_a_template_starts_from_the_moment_that_it_was_ready(start):
    start("minimal")
    once = "echo $RANDOM$RANDOM >>once; sleep 9999"
    Template.build(Template().from_base_image().set_start_cmd(once, wait_for_file("once")), "app")
    first, second = (Sandbox.create("app", timeout=1800, **PATIENT) for _ in range(2))
    assert first.files.read("once") == second.files.read("once")
    assert [process.tag for process in first.commands.list()] == ["start command"]

    first.commands.run("exec -a marked sleep 999", background=True, timeout=0)
    first.pause(mode="filesystem", **PATIENT)
    assert (
        first.connect(**PATIENT).commands.run("grep -sl ^marked /proc/*/cmdline || true").stdout
        == ""
    )
    eventually(lambda: len(first.files.read("once").split()) == 2)


@pytest.mark.timeout(1800)
def test_a_fork_has_the_interpreters_variables(start):
    from e2b_code_interpreter import Sandbox

    start("e2b")
    parent = Sandbox.create("base", timeout=1800, **PATIENT)
    parent.run_code("x = [1]", timeout=0)
    (fork,) = parent.fork(timeout=1800, **PATIENT)
    assert [each.run_code("x.append(2); x", timeout=0).text for each in (fork, parent)] == [
        "[1, 2]"
    ] * 2
