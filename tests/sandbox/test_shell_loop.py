"""The loop inside bash does what the prompt does."""

import re
from pathlib import Path

import pytest

import agentenv
from tests.support import HOW_IT_RUNS, eventually

SESSIONS = {
    "status": ["(exit 255)", "echo $?", "return 7; echo no", "echo $?", "false", "", "echo $?"],
    "errors": ["nothing", "cd /no", "echo ${x?gone}; echo a\necho b", "fi", "echo $?", "echo $(("],
    "misplaced": ["break", "continue 2", "local a", "readonly r=1; r=2\necho on", "echo $LINENO"],
    "names": ["f() { echo $FUNCNAME $BASH_SOURCE $0; }", "f", "echo $BASH_SOURCE $- $SHLVL $PPID"],
    "arguments": ["set -- a b", "echo $# $2; shift", "echo $*"],
    "tracing": ["set -x", "echo a", "set +x", "set -v", "echo b", "set +v", "echo c"],
    "errexit": ["set -e", "false || true", "false && true", "echo $-"],
    "posix": ["set -o posix", "set -o nothing", "if", "echo on", ". /no/file", "echo on"],
    "err trap": ["trap 'echo err $?' ERR; false", "true", "(exit 3)", "trap - ERR", "false"],
    "return trap": ["trap 'echo left' RETURN", "echo a", "trap - RETURN", "echo b"],
    "exit trap": ["trap 'echo bye' EXIT", "echo a", "exit 3", "echo b"],
    "signals": ["trap 'echo got' USR1; kill -USR1 $$; echo on", "kill -INT $$; echo no", "echo $?"],
    "interrupts": ["kill -INT $$", "echo a", "sh -c 'kill -INT $$'", "echo b", "kill -HUP $$", ":"],
    "jobs": ["sleep 999 &", "jobs", "kill %1; wait; jobs", "(exit 5) &", "wait $!", "jobs"],
    "substitutions": ["cat <(echo a)", "read a < <(echo b); echo $a", "ls /proc/self/fd | wc -l"],
    "descriptors": ["exec 3>file 9<&0", "echo a >&3; cat file", "exec >file", "echo b; cat <&9"],
    "ours": ["exec 244>&- 245>&-", "echo a", "exec 246>file", "echo b", "exec 247<&-", "echo c"],
    "aliases": ["alias a='echo 1'; a\na", "a", "shopt -u expand_aliases", "a"],
    "crashes": ["sh -c 'kill -SEGV $$'", "echo $?"],
    "lengths": [f"echo {'x' * size} | wc -c; return 3" for size in range(4070, 4080)],
}


@pytest.mark.parametrize("actions", SESSIONS.values(), ids=SESSIONS)
def test_a_session_is_the_same_on_every_path(make_shell, actions):
    def play(path):
        box = make_shell("namespace", path)
        results = map(box.run, actions)
        return [
            (re.sub(r"\b\d{4}\b(?!\n)", "PID", r.output), r.exit_code, r.shell_lost)
            for r in results
        ]

    assert play("loop") == play("zygote") == play("prompt")


def test_the_loop_starts_again_after_whatever_ends_it(make_shell):
    box = make_shell("namespace", "loop")
    only_in_the_loop = "echo $_"
    for ending in ["return", "true &", "set -x; set +x", "set -e", "kill -INT $$", "sleep 999"]:
        box.run(ending, 0.2 if "sleep" in ending else 60)
        box.run("set +e")
        box.run(": kept")
        assert box.run(only_in_the_loop).output == "kept\n", ending


def test_a_trap_runs_while_the_loop_waits(make_shell):
    box = make_shell("namespace", "loop")
    box.run("trap 'echo >>caught' USR1; echo $$ >pid")
    for count in range(1, 4):
        # A signal just before the loop's read waits for the next action.
        eventually(
            lambda: box.run("kill -USR1 $(<pid); test -e caught", trusted=True).exit_code == 0
        )
        assert box.run(f"rm caught; echo {count}").output == f"{count}\n"


@pytest.mark.slow
def test_a_static_bash_which_can_load_nothing_works(closing):
    if not (static := Path("/bin/bash-static")).exists():
        pytest.skip("This needs bash-static.")
    box = closing(agentenv.Sandbox(backend="namespace"))
    box.run("rm /usr/bin/bash", trusted=True)
    box.write("/usr/bin/static", static.read_bytes())
    box.run("chmod +x /usr/bin/static; ln -s static /usr/bin/bash; exit")
    assert box.run(f"kept=yes; {HOW_IT_RUNS}").output == "prompt\n"
    assert box.run("sleep 999", 0.2).timed_out
    assert box.run("echo $kept; (exit 3)") == agentenv.Result("yes\n", 3, False, False, 0)
