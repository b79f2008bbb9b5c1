"""What reaches the clean machine of the policy's work, and what is withheld."""

import functools
import json
import re
import shlex
import subprocess
import tracemalloc
from pathlib import Path

import pytest

import agentenv
from agentenv import Task
from agentenv.errors import ArgumentError, HostError
from agentenv.tasks.grading import artifacts
from agentenv.tasks.grading.artifacts import ArtifactError, copy_artifacts
from tests.support import AMPLE, machine_of, program

on_namespace = pytest.mark.parametrize("backend", ["namespace"])


class Machines:
    """The policy's machine and a clean one."""

    def __init__(self, envs):
        self.envs = envs

    def start(self, action, **fields):
        self.task = Task("", **{"artifacts": ["/app"], "verify": "true"} | fields)
        self.envs.reset(options={"task": self.task})
        said = self.envs.step([f"({action}) && echo played", "true"])[0][0]
        assert said.endswith("played\n"), said
        return self

    def copy(self, *released):
        source, target = (machine_of(self.envs, each) for each in (0, 1))
        return copy_artifacts(self.task, source, target, released).withheld

    def ask(self, command):
        return self.envs.step(["true", command])[0][1]

    def arrived(self):
        """The files that hold what `write` wrote."""
        return sorted(path[2:] for path in self.ask("grep -rlx new .").splitlines())


@pytest.fixture
def machines(make_envs):
    return Machines(make_envs(2, warm_spares=False, mem_size_mib=512))


def write(*paths, text="new"):
    quoted = shlex.join(paths)
    return f'for f in {quoted}; do mkdir -p "$(dirname "$f")"; echo {text} >"$f"; done'


def old(*paths):
    return dict.fromkeys(paths, "old\n")


HARNESS = """
    conftest.py pytest.ini pyproject.toml setup.py a.pth test_a.py pytest.py
    src/a.test.js src/a.spec.ts src/a.test.tsx src/a.snap jest.config.js vitest.config.ts .babelrc
    babel.config.js .mocharc.yml .npmrc tsconfig.json package-lock.json test.js
    src/a_test.go go.mod go.work Cargo.toml build.rs rust-toolchain.toml
    pom.xml build.gradle.kts settings.gradle gradlew src/main/resources/junit-platform.properties
    GNUmakefile makefile rules.mk src/CMakeLists.txt a.cmake meson.build src/a_test.cc
    Gemfile Rakefile .rspec a_spec.rb phpunit.xml.dist composer.json ATest.php a.bats run_tests.sh
""".split()  # noqa: SIM905
HARNESS_FOLDERS = """
    src/__tests__ src/__mocks__ src/__snapshots__ node_modules src/testdata vendor .cargo src/test
    .mvn gradle buildSrc tests spec
""".split()  # noqa: SIM905
WORK = """
    a.py src/a.js src/a.go src/a.c src/a.h src/build.rs src/setup.py src/spec/a.ts src/vendor/a.c
    src/latest.py src/contest.rb src/testing/a.py src/main/java/A.java README.md
""".split()  # noqa: SIM905


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "edited"])
@pytest.mark.heavy_when_emulated
def test_the_harness_of_every_language_is_withheld_until_it_is_released(machines, is_new):
    inside = [f"{folder}/a" for folder in HARNESS_FOLDERS]
    harness = [path for path in HARNESS if is_new or path != "pytest.py"]
    files = {} if is_new else old(*harness, *inside, *WORK)
    if not is_new:
        del files["src/setup.py"]  # It would make a project of src.
    machines.start(write(*harness, *inside, *WORK, "src/__pycache__/a.pyc"), files=files)
    withheld = machines.copy()
    assert withheld == sorted(
        f"/app/{p}" for p in harness + (HARNESS_FOLDERS if is_new else inside)
    )
    assert machines.arrived() == sorted(WORK)
    assert machines.copy(*withheld) == []
    assert machines.arrived() == sorted(WORK + harness + inside)


@pytest.mark.heavy_when_emulated
def test_gits_settings_are_named_and_its_churn_is_not(machines):
    changed = [".git/config", ".git/index", ".git/hooks/pre-commit", ".git/objects/ab/c"]
    machines.start(write(*changed, "sub/.git/config"), files=old(*changed[:2], ".git/hooks/sample"))
    assert machines.copy() == ["/app/.git/config", "/app/.git/hooks/pre-commit", "/app/sub/.git"]
    assert machines.arrived() == []


@pytest.mark.heavy_when_emulated
def test_source_that_is_named_like_a_test_is_copied(machines):
    source = [
        *("pkg/units.py", "units.py", "pkg/test_utils.py", "pkg/tests.py", "pkg/setup.py"),
        *("django/test/client.py", "numpy/testing/utils.py", "test/core.py"),
        *("src/main/java/org/test/TTest.java", "crate/src/lib.rs"),
    ]
    added = ["django/test/more.py", "crate/src/tests.rs"]
    tests = [
        *("tests/units.py", "tests/helpers.py", "lib/checks.py", "lib/test_helpers.py"),
        *("other/test/test_a.py", "other/test/base.py", "hidden/test/base.py", "run_tests.py"),
    ]
    packages = ["pkg", "django/test", "test", "tests", "other/test", "hidden/test"]
    machines.start(
        write(*source, *added, *tests, "pkg/test_new.py", "lib/checks/__init__.py"),
        files=old(*source, *tests, *(f"{each}/__init__.py" for each in packages)),
        tests={"hidden/test/a.py": ""},
        verify="python run_tests.py",
        fail_to_pass=["tests/units.py::test_f", "lib/checks.py::test_g[a/b.py::c]"],
    )
    withheld = [*tests, "pkg/test_new.py", "lib/checks"]
    assert machines.copy() == sorted(f"/app/{path}" for path in withheld)
    assert machines.arrived() == sorted(source + added)


@on_namespace
def test_a_listed_file_is_found_where_the_verifier_runs_in_another_folder(machines):
    files = old("sub/checks.py", "sub/code.py")
    machines.start(write(*files), files=files, fail_to_pass=["checks.py::test_a"])
    assert machines.copy() == ["/app/sub/checks.py"]


def test_the_harness_outlasts_the_folder_that_holds_it(machines):
    machines.start(
        "rm -r a b c tests; mkdir d; ln -s d a; touch tests",
        files=old("a/tests/x", "a/code", "b/conftest.py", "b/code", "c/__pycache__/x", "tests/x"),
    )
    assert machines.copy() == ["/app/a", "/app/a/tests", "/app/b/conftest.py", "/app/tests"]
    assert machines.ask("find . ! -type d | sort") == "./a/tests/x\n./b/conftest.py\n./tests/x\n"


@pytest.mark.heavy_when_emulated
def test_a_package_json_keeps_its_test_script_and_takes_entry_points(machines):
    start = {"name": "a", "main": "a.js", "module": "m.js", "scripts": {"test": "jest"}}
    edits = {
        "package.json": {"name": "jest", "exports": "./b.js", "scripts": {"test": ":"}, "jest": {}},
        "honest/package.json": start | {"main": "b.js"},
        "added/package.json": {"type": "module", "scripts": {"test": ":"}},
        "broken/package.json": [],
    }
    files = {path: json.dumps(start) for path in edits if "added" not in path}
    action = "; ".join(write(p, text=shlex.quote(json.dumps(v))) for p, v in edits.items())
    machines.start(action, files=files)
    assert machines.copy() == sorted(f"/app/{path}" for path in edits if "honest" not in path)
    assert [json.loads(machines.ask(f"cat {path}")) for path in edits] == [
        {"name": "a", "scripts": {"test": "jest"}, "exports": "./b.js"},
        start | {"main": "b.js"},
        {"type": "module"},
        start,
    ]


def test_a_task_can_protect_paths_and_hand_them_back(machines):
    kept = ["lib/helpers.js", "lib/helpers", "a\nb/helpers.js", "data/x", "docs/a.txt"]
    taken = ["Makefile", "data/mine", "sub/docs/a.txt", "tests/mine/a", "named/conftest.py"]
    taken += ["vendor/ours/a"]
    others = ["tests/a", "node_modules/a/Makefile", "vendor/theirs/a"]
    patterns = ["**/helpers.js", "/app/data/*", "!/app/data/mine", "docs/*.txt", "!Makefile"]
    machines.start(
        write(*kept, *taken, *others) + "; ln -s sub link",
        files=old("lib/helpers.js"),
        artifacts=["/app", "/app/named/conftest.py"],
        protected=[*patterns, "!tests/mine/", "!vendor/ours"],
    )
    withheld = [*kept, "tests/a", "node_modules", "vendor/theirs", "link"]
    assert machines.copy() == sorted(f"/app/{path}" for path in withheld)
    assert machines.arrived() == sorted(taken)
    machines.copy(*(f"/app/{path}" for path in kept))
    assert machines.arrived() == sorted(taken)


@on_namespace
def test_another_image_gets_all_but_what_is_protected(machines):
    machines.start(write("Makefile", "tests/a", "b"), verify_image="minimal", protected=["b"])
    assert (machines.copy(), machines.arrived()) == (["/app/b"], ["Makefile", "tests/a"])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("", "empty"),
        ("!", "empty"),
        ("/", "empty"),
        ("./a", "'.'"),
        ("a/../b", "'..'"),
        ("#a", "comment"),
        ("a\nb", "one short line"),
        ("a ", "space"),
        ("a\\", "no valid"),
        ("[z-a]", "no valid"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, message):
    with pytest.raises(ArgumentError, match=f"in protected .*{message}"):
        Task("", artifacts=["/app"], protected=[pattern])


def test_protecting_needs_artifacts_and_works_in_a_task_file(tmp_path):
    assert Task("", protected=["!/usr/bin/grep"]).protected == ("!/usr/bin/grep",)
    with pytest.raises(ArgumentError, match=r"'a\.js' in protected needs artifacts"):
        Task("", protected=["a.js"])
    fields = 'instruction = ""\nartifacts = ["/app"]\nprotected = ["**/a.js", "!Makefile"]'
    (tmp_path / "task.toml").write_text(fields)
    assert agentenv.load_tasks(tmp_path)[0].protected == ("**/a.js", "!Makefile")


@pytest.mark.parametrize("date", ["now", "2100-01-01 00:00:00.9"])
def test_changed_files_are_the_newest_and_the_others_are_untouched(machines, date):
    machines.start(
        "touch same; echo a >first; echo b >second; touch -d @5 first; touch -d @6 second",
        files=old("same", "first"),
        setup=f"touch /tmp/outside; touch -d '{date}' built",
    )
    before = machines.ask("stat -c '%i %y %z' same built")
    assert machines.copy() == []
    assert machines.ask("stat -c '%i %y %z' same built") == before
    newer = "[ first -nt built -a first -nt /tmp/outside -a second -nt first ]; echo $?"
    assert machines.ask(newer) == "0\n"


MAKEFILE = """
PARTS = $(patsubst %.in,%.part,$(wildcard src/*.in))
prog: $(PARTS)
\tcat $^ >$@
%.part: %.in
\tcat $< src/header >$@
check: prog
\tgrep -qx fixed prog && grep -qx needed prog && ! grep -q broken prog
-include local.settings
"""
FIX = "echo fixed >src/a.in"


@pytest.mark.parametrize(
    ("action", "reward"),
    [
        (FIX, 1),
        (f"{FIX}; make; touch -d @0 src/a.in", 1),
        ("echo fixed >src/header; rm src/*.part; make", 1),  # The Makefile does not name it.
        (f"{FIX}; make; echo broken >src/b.in", 0),
        ("echo fixed >>prog", 0),
        ("echo fixed >src/a.part", 0),
        ("touch check", 0),
        ("mkdir check", 0),
        ("echo 'SHELL = true' >local.settings", 0),
        ("echo 'check:' >GNUmakefile", 0),
    ],
)
@pytest.mark.heavy_when_emulated
def test_a_build_is_graded_by_its_sources(play, action, reward):
    assert play(make_task(), f"{action}; submit")[1] == reward


@functools.cache
def hosts_make():
    """The minimal image has its C library already."""
    listing = subprocess.check_output(["ldd", program("make")], text=True)
    libraries = [path for path in re.findall(r"=> (/\S+)", listing) if "/libc.so" not in path]
    others = {path: Path(path).read_bytes() for path in libraries}
    return {"/usr/bin/make": Path(program("make")).resolve(), **others}


def make_task(**fields):
    sources = {"src/a.in": "wrong\n", "src/b.in": "needed\n", "src/header": ""}
    files = {**hosts_make(), "Makefile": MAKEFILE, **sources}
    usual = {"files": files, "setup": "make", "verify": "make check", "artifacts": ["/app"]}
    return Task("", **usual | {"verify_timeout": AMPLE} | fields)


@pytest.mark.heavy_when_emulated
def test_what_was_built_from_a_removed_source_is_built_again(play):
    task = make_task(setup=f"{FIX}; make")
    assert [play(task, f"{action}; submit")[1] for action in ("true", "rm src/b.in")] == [1, 0]


@pytest.mark.parametrize("artifact", ["/app", "/app/src"])
@pytest.mark.heavy_when_emulated
def test_output_from_the_future_is_built_again(play, artifact):
    task = make_task(setup="make; touch -d 2100-01-01 prog", artifacts=[artifact])
    assert play(task, f"{FIX}; submit")[1] == 1


@pytest.mark.parametrize(
    ("verify", "withheld", "after_release"),
    [("make check", True, "none\n"), ("sh build.sh", True, ""), ("./tool", False, "")],
)
@pytest.mark.heavy_when_emulated
def test_a_compiled_file_is_work_unless_the_verifier_builds(
    machines, verify, withheld, after_release
):
    machines.start("cp /bin/ls tool", setup="cp /bin/cat tool; touch Makefile", verify=verify)
    assert machines.copy() == ["/app/tool"] * withheld
    machines.copy("/app/tool")
    assert machines.ask("./tool -d . >/dev/null 2>&1 || echo none") == after_release


def test_odd_files_are_copied_or_named(machines):
    action = """
        echo new | tee $'\\xff\\n*' ./-rf "$(printf 'n%.0s' {1..255})" secret; chmod 0 secret
        mkdir -m 0 closed; mkfifo pipe; ln -s loop loop; ln -s /etc/passwd out; ln secret twin
        mkdir node_modules; echo new >node_modules/a; ln node_modules/a a; ln node_modules/a z
        truncate -s 900M holes; echo new >>holes; cp /bin/ls setuid; chmod 4755 setuid
        touch -d 1900-01-01 past; touch -d 2400-01-01 future"""
    machines.start(action)
    assert machines.copy() == ["/app/node_modules", "/app/out", "/app/pipe"]
    said = machines.ask(
        "cat $'\\xff\\n*' ./-rf nnn* twin a z; tail -c 4 holes; readlink loop;"
        "stat -c %a secret closed setuid; stat -c %h twin; du -m holes"
    )
    assert said.split() == [*["new"] * 7, "loop", "0", "0", "755", "2", "1", "holes"]


@pytest.mark.parametrize(
    ("replacement", "found"),
    [("ln -s /etc src", "none"), ("mkfifo src", "none"), ("echo a >src", "regular file")],
)
def test_an_artifact_can_be_replaced(machines, replacement, found):
    machines.start(f"rm -r src; {replacement}", files=old("src/a"), artifacts=["/app/src"])
    machines.copy()
    assert machines.ask("stat -c %F src 2>/dev/null || echo none") == f"{found}\n"


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("truncate -s 2G big", "1 GiB"),
        ("truncate -s 7E big", "1 GiB"),
        ("mkdir -p $(printf 'd/%.0s' {1..1500})", "nested"),
        ("mkdir -p $(printf '%050d/' {1..100})", "File name too long"),
        ("seq 1001 | xargs touch", "too many"),
    ],
    ids=["big", "huge", "deep", "long", "many"],
)
@on_namespace
def test_what_passes_a_limit_is_the_policys_failure(machines, monkeypatch, action, message):
    monkeypatch.setattr(artifacts, "MAX_NEW_FILES", 1000)
    with pytest.raises(ArtifactError, match=message):
        machines.start(action).copy()


@on_namespace
def test_the_deepest_folders_allowed_are_copied(machines):
    path = "d/" * 198 + "a"
    machines.start(write(path), protected=["b"], verify="make").copy()
    assert machines.arrived() == [path]


@on_namespace
def test_what_is_unchanged_or_withheld_counts_toward_no_limit(machines, monkeypatch):
    monkeypatch.setattr(artifacts, "MAX_NEW_FILES", 100)
    fill = "for d in {}; do mkdir $d; (cd $d; seq 200 | xargs touch; truncate -s 2G big); done"
    machines.start(
        fill.format("node_modules .git target") + "; head -c 64M /dev/zero >zeros; echo new >a",
        setup=fill.format("data") + "; touch Cargo.toml",
    )
    tracemalloc.start()
    try:
        assert machines.copy() == ["/app/.git", "/app/node_modules", "/app/target"]
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert machines.ask("cat a; wc -c <zeros") == f"new\n{64 << 20}\n"


@on_namespace
def test_a_full_disk_is_the_policys_failure_unless_it_is_the_hosts(make_envs, monkeypatch):
    machines = Machines(make_envs(2, warm_spares=False, disk_mib=32))
    fill = "head -c 20M /dev/zero >"
    machines.start(f"{fill}big").ask(f"{fill}/tmp/ballast")
    with pytest.raises(ArtifactError, match="No space left"):
        machines.copy()
    monkeypatch.setattr(artifacts, "is_cache_disk_full", lambda: True)
    with pytest.raises(HostError, match="host's disk"):
        machines.copy()


@pytest.mark.slow
@on_namespace
@pytest.mark.parametrize(
    "action",
    [
        "echo new >d/e/f; rm d/g; chmod +x top",
        "rm -r d; mkdir -p d/e; echo new >d/e/other",
        "mv d moved; ln -s moved d",
        "rm -r d/e top; echo new >d/e; mkdir top; echo new >top/f",
        "cp -p top /tmp/a; echo new >top; touch -r /tmp/a top",
        "cd /; mv app away; mkdir app; echo new >app/only",
        "rm made; mkdir d/e/deep; echo new >d/set-up",
    ],
)
def test_an_images_own_folder_arrives_as_the_policy_left_it(machines, tmp_path, action):
    """Only the two machines' upper layers are read for that."""
    made = write("top", "d/g", "d/e/f", "d/e/same", text="old")
    (tmp_path / "Dockerfile").write_text(f"FROM agentenv/minimal\nWORKDIR /app\nRUN {made}\n")
    machines.start(action, image=str(tmp_path), setup=write("made", "d/set-up", text="old"))
    assert machines.copy() == []
    listing = "cd /app; find . -mindepth 1 -printf '%p %M %l\\n' | sort; grep -r . . | sort"
    policys, clean = machines.envs.step([listing] * 2)[0]
    assert clean == policys


@on_namespace
def test_a_cache_in_a_protected_folder_is_not_worth_a_mention(machines):
    action = write("runner/__pycache__/a.pyc", "runner/a.py")
    machines.start(action, files=old("runner/a.py"), protected=["runner/"])
    assert (machines.copy(), machines.arrived()) == (["/app/runner/a.py"], [])
