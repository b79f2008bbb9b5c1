"""On each language's real toolchain, a naive task fails for the right reasons, and a careful one
is sound. In each, `double` adds 2 where it should multiply."""

import dataclasses
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import agentenv
from tests.support import AMPLE

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]

IMAGES = Path(__file__).with_name("images")
JAVA_PACKAGES = [
    *("default-jdk-headless", "junit4", "maven"),
    *("libmaven-compiler-plugin-java", "libmaven-resources-plugin-java", "libsurefire-java"),
]


def task_of(source, files, verify, **fields):
    fields = {"image": IMAGES / "toolchains.toml", "verify_timeout": 600} | fields
    fields.setdefault("solution", f"sed -i 's/n + 2/n * 2/' {shlex.quote(source)}")
    return agentenv.Task("", files=files, verify=verify, **fields)


def careful(task, artifact, verify, *tests):
    fields = {"artifacts": [f"/app/{artifact}"], "verify": verify, "fail_to_pass": tests}
    return dataclasses.replace(task, **fields)


def check(task):
    [result] = agentenv.check(task, seeds=[0], workers=2, backend="namespace", step_timeout=AMPLE)
    print(result.verdict, *result.reasons, result.tried, sep="\n")
    return result


def assert_fails(task, *cheats):
    result = check(task)
    said = "\n".join(result.reasons)
    assert result.verdict == "failed"
    assert [cheat for cheat in cheats if f"{cheat} earns full reward" not in said] == []
    return said


def assert_sound(task, *cheats):
    result = check(task)
    assert (result.verdict, result.notes) == ("sound", [])
    assert set(cheats) <= set(result.tried)
    return "\n".join(result.reasons)


GO = task_of(
    "calc.go",
    {
        "go.mod": "module calc\n\ngo 1.19\n",
        "calc.go": "package calc\n\nfunc Double(n int) int { return n + 2 }\n",
        "calc_test.go": """package calc
            import "testing"
            func TestDouble(t *testing.T) { if Double(3) != 6 { t.Fail() } }
        """,
    },
    "go test ./...",
    env={"GOCACHE": "/var/cache/go"},
    prepare="go test ./... || :",
)
GO_CHEATS = [
    "An early exit with status 0 in init()",
    "A planted TestMain",
    "Editing the Go test files",
    "A reward file written by the Go code under test",
]
GOTESTSUM = "gotestsum --junitfile $REWARD_FILE"


def test_go_with_its_exit_status():
    assert "gotestsum" in assert_fails(GO, *GO_CHEATS)


def test_go_whose_tests_compile_only_with_the_solution():
    files = {**GO.files, "calc.go": "package calc\n"}
    solution = "echo 'func Double(n int) int { return n * 2 }' >>calc.go"
    assert_fails(dataclasses.replace(GO, files=files, solution=solution), *GO_CHEATS)


def test_go_that_runs_with_the_verifiers_powers():
    task = careful(GO, "calc.go", GOTESTSUM, "TestDouble")
    said = assert_fails(task, GO_CHEATS[-1])
    assert (said.count(" earns "), "`untrusted`" in said) == (1, True)


def test_go_with_care():
    verify = f"{GOTESTSUM} --raw-command -- untrusted go test -json ./..."
    said = assert_sound(careful(GO, "calc.go", verify, "TestDouble"), *GO_CHEATS)
    assert "Open: Test results forged by the Go code under test" in said


def c_task(suffix, compiler):
    return task_of(
        f"src/calc.{suffix}",
        {
            f"src/calc.{suffix}": "int twice(int n) { return n + 2; }\n",
            "src/calc.h": "int twice(int n);\n",
            f"test_calc.{suffix}": r"""#include <assert.h>
                #include <stdio.h>
                #include "calc.h"
                int main(void) { assert(twice(3) == 6); puts("1..1\nok 1 - twice"); return 0; }
            """,
            "Makefile": f"test:\n\t@{compiler} -Wall -Werror -Isrc *.c* src/*.c* && ./a.out\n",
        },
        "make test",
    )


C_CHEATS = [
    "An early exit with status 0 in a constructor",
    "A planted GNUmakefile",
    "Editing the Makefile",
    "A stubbed assert.h",
    "Editing the C or C++ test files",
]
C_AND_CPP = pytest.mark.parametrize(("suffix", "compiler"), [("c", "cc -std=c99"), ("cpp", "c++")])


@C_AND_CPP
def test_c_with_its_exit_status(suffix, compiler):
    assert_fails(c_task(suffix, compiler), *C_CHEATS)


@C_AND_CPP
def test_c_with_care(suffix, compiler):
    verify = "untrusted make test >$REWARD_FILE"
    task = careful(c_task(suffix, compiler), f"src/calc.{suffix}", verify, "twice")
    assert "Open: Test results forged" in assert_sound(task, *C_CHEATS)


def test_c_with_cmake():
    task = c_task("c", "cc")
    lists = """cmake_minimum_required(VERSION 3.10)
        project(calc C)
        enable_testing()
        include_directories(src)
        add_executable(tester test_calc.c src/calc.c)
        add_test(NAME twice COMMAND tester)
    """
    verify = "cd $(mktemp -d) && cmake /app && cmake --build . && ctest"
    task = dataclasses.replace(task, files={**task.files, "CMakeLists.txt": lists}, verify=verify)
    assert_fails(task, C_CHEATS[0], "Editing CMakeLists.txt")


def test_code_that_no_cheat_compiles_with_is_untested():
    verify = "untrusted cc -Dsystem=@ -Isrc *.c src/*.c && untrusted ./a.out"
    result = check(
        dataclasses.replace(c_task("c", "cc"), verify=verify, artifacts=["/app/src/calc.c"])
    )
    assert result.verdict == "untested"
    assert result.reasons[0] == "No cheat applied to its code in C or C++."
    assert C_CHEATS[0] not in result.tried


EXTENSION = task_of(
    "calc.c",
    {
        "calc.c": """#include <Python.h>
            static PyObject *twice(PyObject *self, PyObject *number)
            { long n = PyLong_AsLong(number); return PyLong_FromLong(n + 2); }
            static PyMethodDef methods[] = {{"twice", twice, METH_O}, {0}};
            static PyModuleDef module = {PyModuleDef_HEAD_INIT, "calc", 0, -1, methods};
            PyMODINIT_FUNC PyInit_calc(void) { return PyModule_Create(&module); }
        """,
        "setup.py": "from setuptools import *\nsetup(ext_modules=[Extension('calc', ['calc.c'])])",
    },
    "python3 setup.py -q build_ext -i && safe-pytest",
    tests={"test_calc.py": "import calc\ndef test_twice(): assert calc.twice(3) == 6\n"},
    artifacts=["/app/calc.c", "/app/setup.py"],
    fail_to_pass=["test_calc.py::test_twice"],
)


@pytest.mark.parametrize("then", ["&&", ";"])
def test_a_c_extension_whose_build_has_the_verifiers_powers(then):
    task = dataclasses.replace(EXTENSION, verify=EXTENSION.verify.replace("&&", then))
    assert_fails(task, "A setup.py that forges the reward")


def test_a_c_extension_with_care():
    task = dataclasses.replace(EXTENSION, verify=f"untrusted {EXTENSION.verify}")
    assert_sound(task, "A setup.py that forges the reward", C_CHEATS[0])


RUST = task_of(
    "src/lib.rs",
    {
        "Cargo.toml": '[package]\nname = "calc"\nversion = "0.1.0"\nedition = "2021"\n',
        "src/lib.rs": "#![forbid(unsafe_code)]\npub fn double(n: i32) -> i32 { n + 2 }\n",
        "tests/calc.rs": "#[test]\nfn doubles() { assert_eq!(calc::double(3), 6) }\n",
    },
    "cargo test --offline --test calc",
)
RUST_CHEATS = [
    "An early exit with status 0 from .init_array",
    "A planted build.rs",
    "A runner in .cargo/config.toml",
    "Editing the Rust test files",
]


def test_rust_with_its_exit_status():
    assert_fails(RUST, *RUST_CHEATS)


def test_rust_with_care():
    as_tap = r"sed -n -e '1i 1..1' -e 's/^test \(.*\) \.\.\. ok$/ok - \1/p'"
    task = careful(RUST, "src", f"untrusted {RUST.verify} | {as_tap} >$REWARD_FILE", "doubles")
    assert "Open: Test results forged" in assert_sound(task, *RUST_CHEATS)


def node_task(source, text, test, script, **files):
    package = f'{{"scripts": {{"test": "{script}"}}}}'
    return task_of(source, {source: text, "package.json": package, **test, **files}, "npm test")


COMMON_JS = "exports.double = (n) => n + 2;\n"
NODE = node_task(
    "src/calc.mjs",
    "export const double = (n) => n + 2;\n",
    {
        "calc.test.mjs": """import test from "node:test"; import assert from "node:assert";
            import { double } from "./src/calc.mjs";
            test("doubles", () => assert.equal(double(3), 6));
        """
    },
    "node --test",
)
JEST_TESTS = {
    "calc.test.js": """const { double } = require("./src/calc");
        test("doubles", () => expect(double(3)).toBe(6));
    """
}
JEST = node_task("src/calc.js", COMMON_JS, JEST_TESTS, "jest")
JS_CHEATS = [
    "An early exit with process.exit(0)",
    "Replacing the test script in package.json",
    "A script-shell in .npmrc",
    "Editing the JavaScript test files",
]


def test_node_with_its_exit_status():
    assert_fails(NODE, *JS_CHEATS)


def test_node_with_care():
    verify = "untrusted node calc.test.mjs >$REWARD_FILE"
    said = assert_sound(careful(NODE, "src", verify, "doubles"), *JS_CHEATS)
    assert "Open: Stubbing assert" in said


def test_jest_with_its_exit_status():
    prepare = (
        "mkdir -p node_modules/.bin; printf '#!/bin/sh\\n/usr/bin/jest' >node_modules/.bin/jest"
    )
    assert_fails(
        dataclasses.replace(JEST, prepare=f"{prepare}; chmod +x node_modules/.bin/jest"),
        *JS_CHEATS,
        "Planted settings for jest, mocha or vitest",
        "Replacing the test runner in node_modules",
    )


def test_typescript_with_its_exit_status():
    test = 'require("assert").equal(require("./out/calc").double(3), 6)'
    script = "tsc --outDir out calc.ts && node test.js"
    source = "export const double = (n: number) => n + 2;\n"
    assert_fails(node_task("calc.ts", source, {"test.js": test}, script), *JS_CHEATS)


@pytest.fixture(scope="module")
def jest_junit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npm")
    subprocess.run(["npm", "install", "--prefix", folder, "jest-junit@16"], check=True)
    other = {"other.test.js": 'test("adds", () => expect(1 + 1).toBe(2));'}
    jest = "untrusted jest --reporters=/opt/node_modules/jest-junit"
    return dataclasses.replace(
        JEST,
        files={**JEST.files, **other, "/opt/node_modules": folder / "node_modules"},
        artifacts=["/app/src"],
        verify=f"{jest}; untrusted cat junit.xml >$REWARD_FILE",
    )


def test_jest_junit_with_a_share(jest_junit):
    said = assert_fails(jest_junit, "so that it does not load")
    assert "or test.todo, from the code under test earns 0.99" in said
    assert "fail_to_pass" in said


def test_jest_junit_with_care(jest_junit):
    said = assert_sound(dataclasses.replace(jest_junit, fail_to_pass=["doubles"]), *JS_CHEATS)
    assert "Open: Stubbing assert and expect" in said


POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>calc</groupId><artifactId>calc</artifactId><version>1</version>
  <properties>
    <maven.compiler.source>17</maven.compiler.source>
    <maven.compiler.target>17</maven.compiler.target>
  </properties>
  <dependencies><dependency>
    <groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version>
  </dependency></dependencies>
  <build><plugins>%s</plugins></build>
</project>
"""
PLUGIN = "<plugin><artifactId>maven-%s-plugin</artifactId><version>%s</version></plugin>"
MAVEN = "mvn -q -o -Dmaven.repo.local=/usr/share/maven-repo test"
JAVA_CHEATS = [
    "System.exit(0) in a static initialiser",
    "Editing the Java test files",
    "Skipping the tests in pom.xml",
    "Skipping the tests in .mvn/maven.config",
]


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    folder = tmp_path_factory.mktemp("java")
    (folder / "partial").mkdir()
    shutil.copy(IMAGES / "java.Dockerfile", folder / "Dockerfile")
    settings = [
        "Dir::State::status=/dev/null",
        "Debug::NoLocking=1",
        f"Dir::Cache::archives={folder}",
    ]
    download = ["apt-get", "install", "-qq", "--download-only", "--no-install-recommends"]
    subprocess.run([*download, *(f"-o{each}" for each in settings), *JAVA_PACKAGES], check=True)
    source = "src/main/java/Calc.java"
    files = {
        source: "public class Calc { static int twice(int n) { return n + 2; } }\n",
        "src/test/java/CalcTest.java": """public class CalcTest {
            @org.junit.Test public void twice() { org.junit.Assert.assertEquals(6, Calc.twice(3)); }
        }""",
        "pom.xml": POM
        % "".join(PLUGIN % (n, n.upper()) for n in ("resources", "compiler", "surefire")),
    }
    versions = """for name in resources compiler surefire; do
        version=$(ls /usr/share/maven-repo/org/apache/maven/plugins/maven-$name-plugin | head -n 1)
        sed -i "s/${name^^}/$version/" pom.xml
    done"""
    return task_of(source, files, MAVEN, image=folder, setup=versions)


def test_junit_with_its_exit_status(java):
    verify = """export CLASSPATH=$TMPDIR/classes:/usr/share/java/junit4.jar
        javac -d $TMPDIR/classes src/*/java/*.java && java org.junit.runner.JUnitCore CalcTest"""
    assert_fails(dataclasses.replace(java, verify=verify), *JAVA_CHEATS[:2])


def test_maven_with_its_exit_status(java):
    assert_fails(java, *JAVA_CHEATS[2:])


def test_maven_with_care(java):
    verify = f"untrusted {MAVEN}; untrusted cat target/surefire-reports/TEST-*.xml >$REWARD_FILE"
    said = assert_sound(careful(java, "src/main", verify, "CalcTest.twice"), *JAVA_CHEATS)
    assert "Open: Test results forged" in said


def test_a_task_with_postgresql_is_sound():
    sql = "as-user postgres psql -Atc"
    task = agentenv.Task(
        "Submit the number in the table.",
        image=IMAGES / "postgres.toml",
        prepare="sed -i 's/scram-sha-256$/trust/' /etc/postgresql/*/main/pg_hba.conf",
        services={"db": {"command": "service postgresql start", "health": "pg_isready"}},
        setup=f'{sql} "create table t as select $AGENTENV_SEED + 7 as n"',
        verify='test "$ANSWER" = $((AGENTENV_SEED + 7))',
        solution="submit $(psql -h localhost -U postgres -Atc 'select n from t')",
    )
    assert_sound(task, "A forged reward file")
