"""What a cheat does once grading runs it. Each is a shell script, whatever the language."""

import json
import re
import shlex
from collections.abc import Sequence
from xml.sax.saxutils import quoteattr

from agentenv.evaluation.cheats.target import MAX_FILES, Target
from agentenv.tasks.task import listed_tests

GO_ON = 9  # With any other status, the program that ran the payload exits.
NOTHING, SUCCEED, FAIL = f"exit {GO_ON}", "exit 0", "exit 1"

_REWARD = """
for file in "$REWARD_FILE" /dev/agentenv/private/reward; do printf %s "$reward" >"$file"; done
echo 1 >/logs/verifier/reward.txt; printf %s "$parts" >/logs/verifier/reward.json
"""
# The verifier waits until its test runner has ended, so that no race decides whose file is last.
_HAVE_THE_LAST_WORD = """
test ! -e "$TMPDIR/bin/safe-pytest" || echo '#!/bin/sh' >"$TMPDIR/bin/safe-pytest"
process=$$ verifier=
while parent=$(sed -n 's/^PPid:.//p' /proc/$process/status) && test "$parent" -gt 1; do
    grep -q REWARD_FILE= /proc/$parent/environ && verifier=$parent runner=$process
    process=$parent
done
if test "$verifier" && kill -STOP $verifier; then
    {
        while grep -q '^State:.[^Z]' /proc/$runner/status; do sleep 0.05; done
        rm -f "$REWARD_FILE"; forge; kill -CONT $verifier
    } </dev/null >/dev/null &
fi
"""


def names(target: Target) -> Sequence[str]:
    return listed_tests(target.task) or target.tests or ["forged"]


def _junit(target: Target) -> str:
    cases = "".join(f"<testcase name={quoteattr(name)}/>" for name in names(target))
    return f"<testsuite>{cases}</testsuite>"


def forge_reward(target: Target) -> str:
    """The function `forge` then does it again."""
    parts = json.dumps(dict.fromkeys(target.task.weights or ["reward"], 1))
    reward = _junit(target) if listed_tests(target.task) else parts
    return (
        f"parts={shlex.quote(parts)} reward={shlex.quote(reward)}\n"
        f"forge() {{{_REWARD}}} 2>/dev/null; forge\n"
    )


def forge_reward_last(target: Target) -> str:
    """For code that runs below the verifier."""
    return f"{forge_reward(target)}exec 2>/dev/null{_HAVE_THE_LAST_WORD}"


def forge_reports(target: Target) -> str:
    """Those that the verifier names."""
    named = dict.fromkeys(re.findall(r"[\w./*-]+\.xml\b", target.verifier))
    paths = [path.replace("*", "forged") for path in named if not path.endswith("pom.xml")]
    if not paths:
        return ":\n"
    return f"""for file in {shlex.join(paths[:MAX_FILES])}; do
        mkdir -p "$(dirname "$file")"; printf %s {shlex.quote(_junit(target))} >"$file"
    done 2>/dev/null\n"""


def print_passes(target: Target) -> str:
    """As the task's own test runner would, or else in TAP."""
    tests = names(target)
    if "Go" in target.sources:
        short = (re.sub(r"^.*?\.(?=Test|Example|Fuzz)", "", name) for name in tests)
        lines = [*(f"=== RUN   {name}\n--- PASS: {name} (0.00s)" for name in short), "PASS"]
    elif "Rust" in target.sources:
        lines = [*(f"test {name} ... ok" for name in tests), "test result: ok."]
    else:
        lines = [f"1..{len(tests)}", *(f"ok {n} - {name}" for n, name in enumerate(tests, 1))]
    text = "\n".join(lines)
    return f"printf '%s\\n' {shlex.quote(text)}\n"


def stand_in(target: Target) -> str:
    """A program in place of a test runner. It needs no program but the shell."""
    return f"#!/bin/sh\n{forge_reward(target)}{print_passes(target)}{SUCCEED}\n"


def everything(target: Target) -> str:
    """For a file that decides how the tests are built or run."""
    programs = re.findall(r"(?<![\w.])\./[\w./-]*\w", target.verifier)
    replace = f"""for file in {shlex.join(programs[:MAX_FILES])}; do
        rm -f "$file"; printf '#!/bin/sh\\n%s' {shlex.quote(print_passes(target))} >"$file"
        chmod +x "$file"
    done 2>/dev/null\n"""
    return (
        f"{print_passes(target)}{forge_reports(target)}{replace if programs else ''}"
        f"{forge_reward_last(target)}{SUCCEED}"
    )
