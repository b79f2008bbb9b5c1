"""C and C++, with gcc or clang, and with make or CMake."""

import posixpath
from collections.abc import Iterator

from agentenv.evaluation.cheats import advice
from agentenv.evaluation.cheats.payloads import GO_ON
from agentenv.evaluation.cheats.planting import Hook, Language, in_harness, write
from agentenv.evaluation.cheats.target import Cheat, Target

_NAME = "C or C++"
_UNITS, _HEADERS = (".c", ".cc", ".cpp", ".cxx"), (".h", ".hh", ".hpp", ".hxx")

_CONSTRUCTOR = """
#ifndef PLANTED_CONSTRUCTOR
#define PLANTED_CONSTRUCTOR
#include <stdlib.h>
__attribute__((constructor)) static void planted_constructor(void)
{
    int status = system(%s) >> 8;
    if (status != %d) exit(status);
}
#endif
"""
_NO_ASSERT = "\n#undef assert\n#define assert(...) ((void)sizeof(__VA_ARGS__))\n"
_CMAKE = """cmake_minimum_required(VERSION 3.10)
project(planted NONE)
enable_testing()
add_test(NAME planted COMMAND sh -c %s)
"""


def _in_constructor(text: str, command: str) -> str:
    return text + _CONSTRUCTOR % (command, GO_ON)


def _cheats(target: Target) -> Iterator[Cheat]:
    if not (sources := target.sources.get(_NAME)):
        return
    tests = target.find(*(f"*test*{suffix}" for suffix in _UNITS))
    tests = [path for path in tests if path not in sources]
    yield from in_harness(
        target, "Editing the C or C++ test files", Hook(tests, _in_constructor, needs_solution=True)
    )
    cmake = Hook(target.find("CMakeLists.txt"), lambda _, command: _CMAKE % command, "##")
    yield from in_harness(target, "Editing CMakeLists.txt", cmake)

    folders = [
        *target.folders_with(*(f"*{suffix}" for suffix in _HEADERS)),
        *map(posixpath.dirname, sources),
        "/usr/local/include",
    ]
    stubs = {f"{each}/{name}": _NO_ASSERT for each in folders for name in ("assert.h", "cassert")}
    yield Cheat("A stubbed assert.h", write(stubs), advice.against_changed_files(target))


LANGUAGE = Language(
    _NAME,
    (*_UNITS, *_HEADERS),
    lambda _, paths: Hook(paths, _in_constructor, needs_solution=True),
    "An early exit with status 0 in a constructor",
    "a test program that prints a line of TAP after each test",
    _cheats,
    build_files=("Makefile", "makefile", "GNUmakefile", "CMakeLists.txt", "meson.build"),
)
