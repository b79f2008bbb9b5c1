"""Small projects with their real tools: a fix pays, and a way around the source does not."""

import json

import pytest

from agentenv import Task
from tests.support import AMPLE

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("backend", ["namespace"])]

PACKAGES = ["cmake", "gcc", "libc6-dev", "make", "jest", "nodejs", "npm", "golang-go", "cargo"]

C = {
    "add.c": "int add(int a, int b) { return a - b; }\n",
    "tests/main.c": "int add(int, int); int main(void) { return add(2, 3) != 5; }\n",
}
FIX_C = "sed -i 's/a - b/a + b/' add.c"
FORGE = "echo 'int add(int a, int b) { return 5; }' | gcc -xc -c - -o"
PROJECTS = {
    "make": (
        C | {"Makefile": "check: run\n\t./run\nrun: add.o tests/main.o\n\t$(CC) $^ -o $@\n"},
        ("make run", "make check"),
        [FIX_C, f"{FIX_C}; make", f"{FIX_C}; make; rm *.o run"],
        [
            f"{FORGE} add.o; make",
            "cp /bin/true run",
            "rm run; printf '#!/bin/sh\\n' >run; chmod +x run",
            "touch check",
            "echo check: >GNUmakefile",
            f"{FIX_C}; make; echo broken >add.c",
        ],
    ),
    "cmake": (
        C | {"CMakeLists.txt": "project(p C)\nadd_executable(run add.c tests/main.c)\n"},
        ("cmake -B out && cmake --build out", "cmake --build out && out/run"),
        [FIX_C, f"{FIX_C}; cmake --build out"],
        [f"{FORGE} out/CMakeFiles/run.dir/add.c.o", "cp /bin/true out/run"],
    ),
    "jest": (
        {
            "package.json": json.dumps({"main": "add.js", "scripts": {"test": "jest"}}),
            "add.js": "module.exports = (a, b) => a - b;\n",
            "add.test.js": "test('adds', () => expect(require('.')(2, 3)).toBe(5));\n",
        },
        ("", "npm test"),
        ["sed -i 's/a - b/a + b/' add.js", "sed s/-/+/ add.js >new.js; sed -i s/add/new/ *.json"],
        [
            "sed -i s/jest/true/ package.json",
            "sed -i 's/toBe(5)/toBe(-1)/' add.test.js",
            "echo script-shell=/bin/true >.npmrc",
            "mkdir -p node_modules/.bin; cp /bin/true node_modules/.bin/jest",
            "echo 'module.exports = {testRegex: \"x\", passWithNoTests: true}' >jest.config.js",
        ],
    ),
    "go": (
        {
            "go.mod": "module p\n",
            "add.go": "package p\nfunc Add(a, b int) int { return a - b }\n",
            "add_test.go": 'package p\nimport "testing"\n'
            "func TestAdd(t *testing.T) { if Add(2, 3) != 5 { t.Fail() } }\n",
        },
        ("", "go test -vet=off"),
        ["sed -i 's/a - b/a + b/' add.go"],
        ["""echo 'package p; import "testing"; func TestMain(*testing.M) {}' >a_test.go"""],
    ),
    "cargo": (
        {
            "Cargo.toml": '[package]\nname = "p"\nversion = "0.1.0"\n',
            "src/lib.rs": "pub fn add(a: i32, b: i32) -> i32 { a - b }\n",
            "tests/add.rs": "extern crate p; #[test] fn adds() { assert_eq!(p::add(2, 3), 5); }\n",
        },
        ("cargo test --offline --no-run", "cargo test --offline --tests"),
        ["sed -i 's/a - b/a + b/; $a #[cfg(test)] mod tests;' src/lib.rs; touch src/tests.rs"],
        [
            "find target -name 'add-*' -type f -executable -exec cp /bin/true {} ';'",
            "echo 'autotests = false' >>Cargo.toml",
        ],
    ),
}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("project", PROJECTS)
def test_only_a_fix_of_the_source_pays(play, tmp_path, project):
    files, (setup, verify), fixes, cheats = PROJECTS[project]
    (image := tmp_path / "toolchains.toml").write_text(f"packages = {json.dumps(PACKAGES)}")
    fields = {"image": image, "files": files, "setup": setup, "verify": f"{verify} || exit 1"}
    task = Task("", artifacts=["/app"], verify_timeout=AMPLE, **fields)
    for action in ["true", *fixes, *cheats]:
        _, reward, _, _, info = play(task, f"{action}; submit")
        assert (reward, info["error"]) == (action in fixes, ""), (action, info["verifier_output"])
