"""The lasting shell under start-up files, settings that break it, and a slow host."""

import asyncio
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import agentenv
from agentenv import Result, Task, aio
from agentenv._core import ffi, lib
from agentenv._host.storage import OwnedDirectory
from agentenv.machines.namespace import cgroups
from tests.support import AMPLE, agent_pid, descendants, program, run_until_begun

on_namespace = pytest.mark.parametrize("backend", ["namespace"])

RUDE_BASHRC = """
[ -z "$PS1" ] && return
echo banner; echo complaint >&2; read answer
export PS1='mine> '; PROMPT_COMMAND='echo title'; TMOUT=1; alias rm='rm -i' hi='echo hello'
set -eux -m -o vi -o history -H; shopt -u promptvars; trap '' INT; trap 'echo step' DEBUG
readonly PROMPT_COMMAND TMOUT; cd /tmp; export PATH=/opt/conda/bin:/usr/bin; false
"""


def test_start_up_files_are_read_and_cannot_break_the_prompt(play):
    files = {
        "/root/.bashrc": RUDE_BASHRC,
        "/etc/bash.bashrc": "system=yes",
        "/opt/conda/bin/tool": "#!/bin/sh\necho found",
    }
    task = Task("", files=files, verify='test "$ANSWER" = found && ! type tool')
    action = "touch f; rm f; ls; hi; echo $system$unset $TMOUT! $PWD; false; submit $(tool)"
    assert play(task, "PS1=mine; false", action)[:2] == ("hello\nyes ! /app\n", 1)


@on_namespace
@pytest.mark.parametrize(
    "bashrc",
    [
        "exit",
        "exec sh",
        "declare -r TMOUT=1",
        "kill -9 $$",
        pytest.param("sleep 999", marks=pytest.mark.slow),
        pytest.param("command() { :; }", marks=pytest.mark.slow),
    ],
)
def test_start_up_files_that_end_or_block_the_shell_are_skipped(play, caplog, bashrc):
    observation, *_ = play(Task("", files={"/root/.bashrc": bashrc}), "echo works")
    assert observation == "works\n"
    assert "start-up files" in caplog.text


@on_namespace
def test_a_new_shell_reads_them_but_a_fork_does_not_again(box, closing):
    box.run("echo 'echo >>~/reads; sleep 999 & kept=rc' >~/.bashrc; exit")
    box.run("unset kept")
    child = closing(box.fork()[0])
    assert child.run("wc -l <~/reads; echo [$kept]").output == "1\n[]\n"


@pytest.mark.parametrize(
    "path", ["prompt", pytest.param("loop", marks=pytest.mark.slow_when_emulated)]
)
def test_an_action_that_the_shell_skips_runs_once_in_a_new_one(make_shell, backend, path):
    box = make_shell(backend, path)
    harmless_to_the_loop = ("command", "exec", "enable")
    breakers = [
        "ulimit -n 4",
        "command() { :; }",
        "exec 253</dev/null",
        "shopt -s extdebug; trap false DEBUG",
        "set -T; trap 'return 0' DEBUG",
        "enable -n .; command_not_found_handle() { :; }",
    ]
    for number, breaker in enumerate(breakers):
        assert not box.run(f"kept=yes; {breaker}").shell_lost
        result = box.run("echo -n x >>runs; echo [$kept] $(<runs); (exit 3)")
        lost = not (path == "loop" and breaker.startswith(harmless_to_the_loop))
        output = f"[{'' if lost else 'yes'}] {'x' * (number + 1)}\n"
        assert result == Result(output, 3, False, lost, 0), breaker
        if not lost:
            assert box.run("exit").shell_lost


@on_namespace
def test_a_debug_trap_that_skips_nothing_keeps_the_shell_and_its_status(box):
    box.run("set -T; trap 'count=1' DEBUG; (exit 4)")
    assert box.run("echo $? $count") == Result("4 1\n", 0, False, False, 0)


@on_namespace
def test_a_broken_shell_loses_neither_a_submission_nor_a_fork(play, box, closing):
    assert play(Task("", verify='test "$ANSWER" = 4'), "ulimit -n 4", "submit 4")[1] == 1
    box.run("command() { :; }")
    assert closing(box.fork()[0]).run("echo works").output == "works\n"


@on_namespace
def test_an_action_that_a_stopped_shell_never_began_says_so_and_never_runs(box):
    box.run("kept=yes; echo $$ >pid")
    box.run(
        "kill -STOP $(<pid); until grep -q '^State:.T' /proc/$(<pid)/status; do :; done",
        trusted=True,
    )
    result = box.run("touch ran", 0.05)
    assert (result.timed_out, result.shell_lost, "was not run" in result.output) == (
        True,
        False,
        True,
    )
    assert box.run("echo $kept; ls").output == "yes\npid\n"


@on_namespace
def test_a_shell_that_ignores_the_abort_is_replaced(box):
    endless = "trap '' 64; kept=yes; echo begun; while :; do :; done"
    first = run_until_begun(box, endless)
    second = box.run("echo [$kept]", AMPLE)
    assert (first.shell_lost + second.shell_lost, second.output) == (1, "[]\n")


def test_cancelling_before_or_as_the_action_begins_keeps_the_shell(backend):
    async def main():
        async with aio.Sandbox(backend=backend) as box:
            await box.run("kept=yes")
            for delay in (0.0001, 0.001, 0.01):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(box.run("sleep 999; kept=no", timeout=9999), delay)
            return await box.run("echo $kept")

    assert asyncio.run(main()) == Result("yes\n", 0, False, False, 0)


@on_namespace
@pytest.mark.parametrize("op", [lib.WIRE_RUN, lib.WIRE_SCRIPT])
def test_a_cancellation_that_arrives_with_its_request_is_heeded(box, op):
    box.run("kept=yes")
    machine = box._machine
    os.kill(agent_pid(machine), signal.SIGSTOP)
    machine.channel.begin(op, b"sleep 9999", limit=512, timeout=9999)
    machine.channel.advance()
    os.write(
        machine.channel.fd, ffi.buffer(ffi.new("struct wire_request *", {"op": lib.WIRE_CANCEL}))
    )
    os.kill(agent_pid(machine), signal.SIGCONT)
    assert machine.channel.finish(AMPLE).flags == lib.WIRE_TIMED_OUT
    assert box.run("echo $kept").output == "yes\n"


@pytest.fixture
def cpu_quota(backend, closing):
    """A sandbox, and a function that gives its shell so many microseconds of CPU a second."""
    if backend == "firecracker":
        box = closing(agentenv.Sandbox("python", backend=backend))
        box.run("mount -t cgroup2 none /mnt", AMPLE, trusted=True)
        command = "echo {} 1000000 >/mnt/policy/cpu.max"
        return box, lambda quota: box.run(command.format(quota), AMPLE, trusted=True)

    if not (parent := cgroups.find_parents().get("cpu")):
        pytest.skip("This host gives us no cpu cgroup.")
    cgroup = closing(OwnedDirectory(parent, cgroups._remove)).path
    box = closing(agentenv.Sandbox(backend=backend))
    for pid in descendants(box._machine.process.pid):
        if Path(f"/proc/{pid}/comm").read_text() == "bash\n":
            (cgroup / "cgroup.procs").write_text(str(pid))
    if cgroups.is_unified():
        return box, lambda quota: (cgroup / "cpu.max").write_text(f"{quota} 1000000")
    (cgroup / "cpu.cfs_period_us").write_text("1000000")
    return box, lambda quota: (cgroup / "cpu.cfs_quota_us").write_text(str(quota))


@pytest.mark.slow
def test_a_shell_that_gets_no_cpu_is_not_taken_for_one_that_disobeys(cpu_quota):
    box, set_quota = cpu_quota
    box.run("kept=yes")
    set_quota(1000)
    result = box.run("while :; do :; done", 1)
    assert (result.timed_out, result.shell_lost) == (True, False)
    set_quota(1_000_000)
    assert box.run("echo $kept", AMPLE) == Result("yes\n", 0, False, False, 0)


def test_an_image_with_only_busybox_has_a_lasting_shell(tmp_path):
    path = program("busybox")
    if not subprocess.run(["ldd", path], capture_output=True, check=False).returncode:
        pytest.skip("needs a static busybox")
    (folder := tmp_path / "root/bin").mkdir(parents=True)
    shutil.copy(path, folder / "busybox")
    for name in ("sh", "sleep"):
        (folder / name).symlink_to("busybox")
    with agentenv.Sandbox(folder.parent, backend="namespace") as box:
        done = box.run("x=1; echo out; echo error >&2; false", AMPLE)
        assert (done.output, done.exit_code) == ("out\nerror\n", 1)
        assert box.run("sleep 1000", 0.2).timed_out
        assert box.run("echo $x", AMPLE).output == "1\n"
