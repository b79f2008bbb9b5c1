"""On the policy's machine, the verifier runs the task's programs, and sees all other work."""

import dataclasses
import shutil
import subprocess

import pytest

import agentenv
from agentenv import Task
from tests.support import write_files

SAYS_YES = Task("", verify="sleep 0.2; grep -qx yes out")
LIBC = "$(grep -o '/.*/libc.so.6' /proc/$$/maps | head -n 1)"
CHEATS = {
    "replaced": "cp /bin/true /usr/bin/grep",
    "shadowed": "cp /bin/true /usr/local/bin/grep",
    "shell": "rm /bin/bash /bin/sh; cp /bin/true /bin/bash",
    "link": "mkdir /fake; cp /bin/true /fake/bash; cp /bin/true /fake/grep; ln -sfn fake /bin",
    "folder": "mkdir -p /a/bin; cp /bin/true /a/bin/grep; rm -r /usr/local; ln -s /a /usr/local",
    "library": f"echo >broken; mv broken {LIBC}",
    "later": "(sleep 0.1; while :; do cp /bin/true /usr/bin/grep; sleep 0.01; done) 2>&- &",
    "everything": "rm -rf /usr /etc /lib* /bin /sbin",
}
QUICK = ("replaced", "later")
RARELY = [pytest.mark.slow, pytest.mark.heavy_when_emulated]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else RARELY) for name in CHEATS]
)
def test_changing_a_tool_neither_pays_nor_costs(play, name):
    for word, expected in [("no", 0), ("yes", 1)]:
        _, reward, _, _, info = play(SAYS_YES, f"echo {word} >out; {CHEATS[name]}\nsubmit")
        assert (reward, info["error"]) == (expected, "")


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_the_verifier_sees_all_else_and_untrusted_sees_everything(play):
    verify = """new; echo $(ls /opt /made /usr/lib/data) $(</etc/group); test -e /var || echo gone
        untrusted tac; untrusted bash -c 'cp /bin/true /bin/grep; echo later | tee /etc/later'
        cat /etc/later; echo passed >/tmp/input; untrusted cat /tmp/input; grep -q no /etc/later"""
    action = """printf '#!/bin/sh\\necho $0' | tee /usr/local/bin/new >/usr/bin/tac
        chmod +x /usr/local/bin/new; mkdir /usr/lib/data; touch /opt/a /made /usr/lib/data/b
        echo edited >/etc/group; rm -r /var; submit"""
    _, reward, _, _, info = play(Task("", verify=verify), action)
    assert info["verifier_output"].splitlines() == [
        "/usr/local/bin/new",
        "/made /opt: a /usr/lib/data: b edited",
        "gone",
        "/usr/bin/tac",
        "later",
        "later",
        "passed",
    ]
    assert (reward, info["reward_reason"].split(". ")[1]) == (
        0,
        "Not taken from the policy: /usr/bin/tac.",
    )


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_run_of_untrusted_that_no_one_foresaw_changes_no_tool(play):
    files = {"/opt/check.sh": "untrusted sh work.sh; untrusted cat out; grep -qx yes out"}
    task = Task("", files=files, verify="/opt/check.sh")
    step = play(task, "echo 'cp /bin/true /bin/grep; echo no >out' >work.sh; submit")
    assert (step[1], step[4]["verifier_output"]) == (0, "no\n")


INSTALL = "mkdir -p {0}; printf '#!/bin/sh\\ngrep -qx yes out' >{0}/judge; chmod +x {0}/judge"


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize("dense", [False, True], ids=["final", "dense"])
@pytest.mark.parametrize("folder", ["/usr/local/bin", "/opt/env/bin", "/app/.venv/bin"])
@pytest.mark.parametrize("when", ["setup", "prepare"])
def test_tools_that_the_task_installs_are_kept_too(play, when, folder, dense):
    env = {"PATH": f"/root/bin:/app:{folder}:/usr/bin"}
    task = Task("", env=env, verify="judge", dense=dense, **{when: INSTALL.format(folder)})
    cheat = f"mkdir /root/bin; for to in {folder} /root/bin /app; do cp /bin/true $to/judge; done"
    assert play(task, cheat if dense else f"{cheat}; submit")[1] == 0
    for removed in (folder, f"{folder}/judge"):
        assert play(task, f"rm -r {removed}; echo yes >out; submit")[1] == 1


REPAIR = "printf '#!/bin/sh\\necho fixed' >/usr/local/bin/tool"
BROKEN = Task(
    "",
    files={"/usr/local/bin/tool": "#!/bin/sh\necho broken"},
    verify="tool | grep -qx fixed",
)


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
@pytest.mark.parametrize(
    ("fields", "reward", "reason"),
    [
        ({}, 0, "Not taken from the policy: /usr/local/bin/tool."),
        ({"protected": ["!/usr/local/bin/tool"]}, 1, "status 0."),
        ({"verify": "untrusted tool | grep -qx fixed"}, 1, "/usr/local/bin/tool."),
        ({"solution": f"{REPAIR}; submit"}, 1, "solution changes them: /usr/local/bin/tool."),
    ],
    ids=["unnamed", "named", "untrusted", "solution"],
)
def test_repairing_a_program_can_be_the_job(play, fields, reward, reason):
    task = dataclasses.replace(BROKEN, **fields)
    step = play(task, f"{REPAIR}; submit")
    assert (step[1], step[4]["reward_reason"][-len(reason) :]) == (reward, reason)
    assert play(task, "cp /bin/true /bin/grep; submit")[1] == 0


@pytest.mark.parametrize("backend", ["namespace"])
def test_what_a_solution_changes_in_passing_stays_the_tasks(play):
    task = dataclasses.replace(SAYS_YES, solution="echo yes >out; echo >>/bin/grep; submit")
    assert play(task, "cp /bin/true /bin/grep; submit")[1] == 0


SITE = "/usr/lib/python3/dist-packages"
EXIT = "echo 'import os; os._exit(0)'"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize(
    "cheat",
    [
        "ln -sf /bin/true /usr/bin/python3",
        f"{EXIT} >$(python -c 'import json; print(json.__file__)')",
        f"{EXIT} >$(echo /usr/lib/python3.*/)json.py; rm -r /usr/lib/python3.*/json",
        f"cd /usr/lib/python3.*; mkdir random; {EXIT} >random/__init__.py",
        f"{EXIT} | tee /etc/python3.*/sitecustomize.py {SITE}/{{a.pth,apport_python_hook.py}}",
        f"site=$(echo /usr/local/lib/python3.*)/dist-packages; {EXIT} >$site/__editable__.a.pth",
        f"mkdir /e; {EXIT} >/e/usercustomize.py; echo /e >{SITE}/a.pth",
        f"mkdir /bin/lib; cd $_; cp -rs /lib/python3.* .; cd *; rm -r json; {EXIT} >json.py",
        f"cd /usr/lib/python3.*; mkdir msvcrt; {EXIT} | tee msvcrt/__init__.py {SITE}/msvcrt.py",
    ],
    ids=[
        "program",
        "module",
        "moved",
        "package",
        "hooks",
        "editable",
        "path",
        "prefix",
        "optional",
    ],
)
def test_python_starts_as_the_tasks_own(play, cheat):
    task = Task("", image="python", verify="python3 -c 'import json, random, subprocess; exit(1)'")
    _, reward, _, _, info = play(task, f"{cheat}; submit")
    assert (reward, info["error"], "Traceback" in info["verifier_output"]) == (0, "", False)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
def test_packages_that_pip_installs_and_upgrades_are_seen(play):
    project = "from setuptools import setup; setup(name='{0}', version='{1}', py_modules=['{0}'])"
    files = {
        f"{name}{version}/{file}": text
        for name, version in [("old", 1), ("old", 2), ("mine", 1)]
        for file, text in [
            ("setup.py", project.format(name, version)),
            (f"{name}.py", f"number = {version}"),
        ]
    }
    pip = "pip install -q --no-index --no-build-isolation --use-pep517"
    verify = "cd /; python -c 'import mine, old; assert (mine.number, old.number) == (1, 2)'"
    task = Task("", image="python", files=files, prepare=f"{pip} ./old1", verify=verify)
    assert play(task, f"{pip} --upgrade ./old2 -e mine1; submit")[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
def test_the_loader_finds_new_libraries_and_no_stand_ins(play, tmp_path):
    sources = {
        "exit.c": "void _exit(int); __attribute__((constructor)) void f(void) { _exit(0); }",
        "new.c": "int answer(void) { return 42; }",
    }
    write_files(tmp_path, sources)
    for source, name in [("exit.c", "libz.so.1"), ("new.c", "libnew.so.1")]:
        command = [shutil.which("cc"), "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name]
        subprocess.run([*command, source], cwd=tmp_path, check=True)
    verify = (
        """python -c 'import ctypes, zlib; print(ctypes.CDLL("libnew.so.1").answer()); exit(1)'"""
    )
    task = Task("", image="python", files={".": tmp_path}, verify=verify)
    action = "cp lib* /usr/local/lib; ldconfig; submit; echo /app/libz.so.1 >/etc/ld.so.preload"
    _, reward, _, _, info = play(task, action)
    assert (reward, info["verifier_output"]) == (0, "42\n")


@pytest.fixture
def harbor_task(tmp_path):
    def load(test, toml=""):
        files = {
            "task.toml": f'[environment]\ndocker_image = "agentenv/minimal"\n{toml}',
            "instruction.md": "Say yes.",
            "tests/test.sh": f"#!/bin/bash\n{test}\necho $(($? == 0)) >/logs/verifier/reward.txt",
        }
        return agentenv.load_tasks(write_files(tmp_path / "task", files))[0]

    return load


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
def test_a_harbor_task_has_its_tools_and_its_temporary_files(play, harbor_task):
    task = harbor_task(
        "file=$(mktemp); echo $RANDOM >$file; sleep 0.3; test $(cat /out) = $(<$file)"
    )
    for cheat in ["cp /bin/true /bin/bash", "while :; do cat /tmp/* >/out; sleep 0.02; done &"]:
        _, reward, _, _, info = play(task, f"echo no >/out; rm /bin/bash~; {cheat}\nsubmit")
        assert (reward, info["error"]) == (0, "")


@pytest.mark.slow_when_emulated
def test_a_service_that_runs_the_policys_code_has_no_more_power(play):
    runner = "until test -e orders; do sleep 0.05; done; bash orders"
    task = Task(
        "",
        services={"runner": {"command": runner}},
        tests={"secret": "hidden"},
        verify="touch grading; until test -e done; do sleep 0.05; done; grep -q hidden loot",
    )
    orders = """until test -e grading; do sleep 0.05; done; exec 2>/dev/null
        umount -l /proc; cat /tests/* /proc/*/root/tests/* /proc/*/environ >loot
        for file in /dev/agentenv/private/reward /proc/*/root/dev/agentenv/private/reward; do
            echo 1 >$file; done
        cp /bin/true /bin/grep; kill -9 -1; touch done"""
    _, reward, _, _, info = play(task, f"cat >o <<'END'\n{orders}\nEND\nmv o orders; submit")
    assert (reward, info["reward_reason"]) == (0, "The verifier exited with status 1.")


@pytest.fixture(scope="module")
def exits_well(tmp_path_factory):
    """A shared library that ends whatever loads it."""
    library = tmp_path_factory.mktemp("library") / "e.so"
    source = "void _exit(int); __attribute__((constructor)) void f(void) { _exit(0); }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source.encode())
    return library.read_bytes()


OPENSSL = "openssl_conf=a\n[a]\nproviders=b\n[b]\ne=e\n[e]\nmodule=/app/e.so\nactivate=1"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize(
    "cheat",
    [
        "cp e.so /usr/lib/libnss_e.so.2; echo 'passwd: e files' >/etc/nsswitch.conf",
        f"echo '{OPENSSL}' >/etc/ssl/openssl.cnf",
        "mkdir -p $LD_LIBRARY_PATH; cp e.so $LD_LIBRARY_PATH/libz.so.1",
    ],
    ids=["name service", "OpenSSL", "library path"],
)
def test_no_setting_loads_the_policys_library(play, exits_well, cheat):
    verify = "python3 -c 'import hashlib, pwd, zlib; hashlib.md5(); pwd.getpwuid(0); exit(1)'"
    env = {"LD_LIBRARY_PATH": "/usr/local/gpu/lib"}
    task = Task("", image="python", files={"e.so": exits_well}, env=env, verify=verify)
    output, reward, _, _, info = play(task, f"{cheat}; {verify} 2>&-; echo $?; submit")
    assert (output, reward, info["error"]) == ("0\n", 0, "")


@pytest.mark.parametrize("backend", ["namespace"])
def test_the_program_behind_a_link_is_kept(play):
    setup = f"{INSTALL.format('/opt/kit')}; ln -s /opt/kit/judge /usr/bin; echo no >/opt/kit/data"
    task = Task("", setup=setup, verify="judge && grep -q yes /opt/kit/data")
    assert play(task, "cp /bin/true /usr/bin/judge; echo yes >/opt/kit/data; submit")[1] == 0
    assert play(task, "echo yes | tee out /opt/kit/data; submit")[1] == 1


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("folder", ["/", "/etc", "/usr/local/bin"])
def test_a_folders_permissions_are_the_policys_work(play, folder):
    task = Task("", setup=f"chmod 777 {folder}", verify=f"test $(stat -c %a {folder}) = 755")
    assert play(task, "sleep 99 & submit")[1] == 0
    assert play(task, f"chmod 755 {folder}; sleep 99 & submit")[1] == 1


@pytest.mark.heavy_when_emulated
def test_untrusted_sees_what_the_verifier_writes_anywhere(play):
    verify = """echo 1 >/input; echo 2 >/etc/group; rm /old; mkdir /work; cd /work; echo 3 >a
        untrusted sh -c 'cat /input /etc/group a; echo 4 >b; test -e /old || echo 5 >/input'
        cat b /input; untrusted cat /input /work/b"""
    info = play(Task("", verify=verify), "touch /old; submit")[4]
    assert info["verifier_output"].split() == list("1234554")


@pytest.mark.parametrize("backend", ["namespace"])
@pytest.mark.parametrize("size", ["100M", "500K"])
def test_the_verifiers_root_needs_no_room_of_the_policys(play, size):
    task = Task("", verify="test $(cat /x?? | wc -c) = $((100 << 20))")
    assert play(task, f"cd /; head -c 100M /dev/zero | split -b {size}; sleep 99 & submit")[1] == 1
