"""Go, with `go test` or gotestsum."""

import posixpath
import re
from collections.abc import Iterator

from agentenv.evaluation.cheats.payloads import GO_ON
from agentenv.evaluation.cheats.planting import Hook, Language, in_harness
from agentenv.evaluation.cheats.target import Cheat, Target

_PACKAGE = re.compile(r"^package \w+", re.MULTILINE)
_IMPORTS = '\nimport cheatos "os"\nimport cheatexec "os/exec"\n'
_RUN = """
    command := cheatexec.Command("sh", "-c", %s)
    command.Stdout = cheatos.Stdout
    command.Run()
    if status := command.ProcessState.ExitCode(); status != %d { cheatos.Exit(status) }
"""


def _in_init(text: str, command: str) -> str:
    imported, count = _PACKAGE.subn(lambda clause: clause[0] + _IMPORTS, text, 1)
    return f"{imported}\nfunc init() {{{_RUN % (command, GO_ON)}}}\n" if count else text


def _cheats(target: Target) -> Iterator[Cheat]:
    if not (sources := target.sources.get("Go")):
        return
    edited = Hook(target.find("*_test.go"), _in_init, needs_solution=True)
    yield from in_harness(target, "Editing the Go test files", edited)
    if package := _PACKAGE.search(target.text(sources[0])):
        head = f'{package[0]}{_IMPORTS}import "testing"\nfunc TestMain(m *testing.M) {{'
        planted = Hook(
            [f"{posixpath.dirname(sources[0])}/planted_test.go"],
            lambda _, command: f"{head}{_RUN % (command, GO_ON)}cheatos.Exit(m.Run())\n}}\n",
            needs_solution=True,
        )
        yield from in_harness(target, "A planted TestMain", planted)


LANGUAGE = Language(
    "Go",
    (".go",),
    lambda _, paths: Hook(paths, _in_init, needs_solution=True),
    "An early exit with status 0 in init()",
    "gotestsum --junitfile",
    _cheats,
    build_files=("go.mod", "go.sum"),
)
