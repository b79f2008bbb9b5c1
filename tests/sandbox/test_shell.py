"""What a policy types, on each path that an action can take."""

import resource
import signal

import pytest

import agentenv
from tests.support import AMPLE, BRIEFLY, EMULATED, eventually, run_until_begun

ON_FIRECRACKER = pytest.mark.firecracker


@pytest.fixture(
    params=[
        "namespace-loop",
        "namespace-prompt",
        pytest.param("namespace-zygote", marks=pytest.mark.heavy_if_slow),
        pytest.param("firecracker-loop", marks=ON_FIRECRACKER),
        pytest.param("firecracker-prompt", marks=[ON_FIRECRACKER, pytest.mark.heavy_if_slow]),
    ]
)
def box(request, make_shell):
    return make_shell(*request.param.split("-"))


def test_a_command_gives_both_streams_in_order_and_its_status(box, request):
    result = box.run("pwd; echo err >&2; echo out; (exit 3)")
    assert result == agentenv.Result("/app\nerr\nout\n", 3, False, False, 0)
    assert box.run("echo $?").output == "3\n"
    assert f"[{box.backend}-" in request.node.name


def test_the_shell_keeps_its_state(box):
    box.run("cd /tmp; declare -A table=([a]=1); greet() { echo hi $1; }; alias g=greet; PS1=mine")
    assert box.run("g ${table[a]}; pwd").output == "hi 1\n/tmp\n"


def test_input_runs_as_in_bash(box):
    cases = {
        "cat <<'EOF'\n$x 'a'\nEOF": "$x 'a'\n",
        "echo 1 2 | awk '{\n  print $2\n}'": "2\n",
        "true &": "",
        "echo a \\\n b": "a b\n",
        "echo a \\": "a \\\n",
        "echo a # it's a comment": "a\n",
        "echo wow!!": "wow!!\n",
        "": "",
    }
    for command, output in cases.items():
        assert box.run(command) == agentenv.Result(output, 0, False, False, 0), command


def test_a_syntax_error_gives_the_message_and_keeps_the_state(box):
    box.run("kept=yes")
    for command, message in [("echo 'a", "unexpected EOF"), ("if then", "syntax error")]:
        result = box.run(command)
        assert message in result.output
        assert (result.exit_code, result.timed_out) == (2, False)
        assert box.run("echo $kept").output == "yes\n"


def test_readers_of_stdin_end(box):
    for command in ["cat", "read x", "sort", "read x </dev/tty"]:
        assert not box.run(command).timed_out
        assert box.run("echo next").output == "next\n"


def test_a_shell_that_ends_is_replaced_and_says_so(box):
    endings = {"exit 7": 7, "exec true": 0, "set -e; false": 1, "kill -9 $$": 137}
    for command, status in endings.items():
        box.run("kept=yes; cd /tmp")
        result = box.run(command)
        assert (result.shell_lost, result.exit_code) == (True, status), command
        assert box.run("echo $kept $PWD") == agentenv.Result("/app\n", 0, False, False, 0)


def test_closing_its_streams_does_not_deafen_the_shell(box):
    for command in ["exec >&-", "exec 2>&- <&-", "exec &>/dev/null", "set -u; echo $unset_name"]:
        assert not box.run(f"kept=yes; {command}").shell_lost
        assert box.run("echo $kept; echo err >&2").output == "yes\nerr\n"


@pytest.mark.parametrize(
    "endless",
    [
        "sleep 999",
        "while :; do :; done",
        pytest.param("while :; do sleep 0.01; done", marks=pytest.mark.slow),
        pytest.param("value=$(sleep 999; touch x)", marks=pytest.mark.slow),
        pytest.param("(sleep 999; touch x) | cat", marks=pytest.mark.slow),
        pytest.param("sleep 999 & wait", marks=pytest.mark.slow),
        pytest.param("mkfifo /dev/shm/pipe; read line </dev/shm/pipe", marks=pytest.mark.slow),
        pytest.param("trap 'echo caught' INT; sleep 999", marks=pytest.mark.slow),
        pytest.param("bash -c 'trap \"\" INT TERM; sleep 999'", marks=pytest.mark.slow),
        pytest.param("kill -STOP $$", marks=pytest.mark.slow),
    ],
)
def test_a_time_out_stops_the_whole_action_and_keeps_the_state(box, endless):
    result = run_until_begun(box, f"cd /tmp; kept=yes; echo begun; {endless}; touch x\ntouch x")
    assert result == agentenv.Result("begun\n", 124, True, False, 0)
    after = box.run("echo $kept $PWD; ls; grep -l '^sleep' /proc/[0-9]*/comm 2>/dev/null")
    assert after.output == "yes /tmp\n"


def test_an_action_that_ignores_signals_costs_the_shell(box):
    result = run_until_begun(box, "trap '' INT TERM; kept=yes; echo begun; while :; do :; done")
    assert (result.timed_out, result.shell_lost) == (True, True)
    assert box.run("echo [$kept]").output == "[]\n"


@pytest.mark.slow
def test_an_action_that_ends_just_at_its_limit_never_shifts_later_replies(box):
    for number in range(20 if EMULATED else 300):
        box.run("sleep 0.002", timeout=0.001 * (1 + number % 6))
        result = box.run(f"echo {number}; (exit {number % 100})")
        assert (result.output, result.exit_code) == (f"{number}\n", number % 100)


def test_a_server_outlives_time_outs_and_its_shell(box):
    assert not box.run("while :; do sleep 999; done & echo $! >pid").timed_out
    assert box.run("sleep 999", BRIEFLY).timed_out
    assert box.run("exit").shell_lost
    assert box.run("kill -0 $(cat pid)").exit_code == 0


def test_orphans_are_reaped(box):
    box.run("(true &) ; (true &)")
    box.run("(true &)", trusted=True)
    zombies = "grep -l '^State:.Z' /proc/[0-9]*/status"
    assert eventually(lambda: box.run(zombies, trusted=True).exit_code == 1)


def test_endless_output_keeps_head_and_tail(box):
    flood = "cat <<<begun$'\\n'$(printf 'y%.0s' {1..2000}); yes"
    result = run_until_begun(box, flood, max_output_bytes=1000)
    assert result.timed_out
    assert result.output.startswith("begun\nyyy")
    assert len(result.output) <= 1000
    assert f"[... {result.cut_bytes} bytes cut ...]" in result.output


@pytest.mark.parametrize(
    "size", [10**6, pytest.param(10**9, marks=[pytest.mark.slow, pytest.mark.heavy_when_emulated])]
)
def test_huge_output_is_counted_and_costs_the_host_nothing(box, size):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = box.run(f"echo first; head -c {size} /dev/zero; echo last", 280)
    head, _, tail = result.output.partition(f"\n[... {result.cut_bytes} bytes cut ...]\n")
    assert (head.rstrip("\0"), tail.lstrip("\0")) == ("first\n", "last\n")
    assert len(head) + result.cut_bytes + len(tail) == size + len("first\nlast\n")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 10_000


def test_odd_bytes_raise_nothing_and_text_is_unchanged(box):
    assert box.run(r"printf 'a\0b\xff\e[31mc'").output == "a\0b\ufffd\x1b[31mc"
    assert box.run(r"printf '\xe2\x82'; sleep 0.1; printf '\xac'").output == "€"
    assert box.run("text='naïve 😀'; echo $text ${#text}").output == "naïve 😀 7\n"
    for limit in range(200, 208):
        output = box.run("printf '€😀%.0s' {1..100}", max_output_bytes=limit).output
        assert "bytes cut" in output
        assert "\ufffd" not in output


def test_output_that_imitates_our_framing_stays_text(box):
    result = box.run(r"printf '\0360 0\037' | tee /dev/stderr; head -c 24 /dev/zero; (exit 5)")
    assert (result.output, result.exit_code) == ("\x1e0 0\x1f" * 2 + "\0" * 24, 5)


def test_any_text_is_an_action(box):
    assert box.run(f": {'x' * 10**6}; echo long", AMPLE).output == "long\n"
    assert "longer than 2 MiB" in box.run("touch ran #" + "x" * (3 << 20)).output
    assert "NUL" in box.run("touch ran\0").output
    assert box.run("echo a\ud800").output.startswith("a\ufffd")
    assert box.run("ls").output == ""


def test_ctrl_c_stops_the_command_and_leaves_the_sandbox_usable(box):
    box.run("kept=yes")
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, BRIEFLY)
        with pytest.raises(KeyboardInterrupt):
            box.run("sleep 9999; touch x", timeout=9999)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert box.run("echo $kept; ls").output == "yes\n"


def test_bad_arguments_and_use_after_close_are_named(box):
    with pytest.raises(agentenv.ArgumentTypeError, match="command must be a str"):
        box.run(["ls"])
    with pytest.raises(agentenv.ArgumentError, match="timeout"):
        box.run("ls", timeout=float("nan"))
    box.close()
    with pytest.raises(agentenv.UsageError, match="closed"):
        box.run("ls")
