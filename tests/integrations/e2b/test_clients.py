"""The JavaScript SDK, the guide's program, and the command line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import guide_code, program, run_python

pytestmark = pytest.mark.isolated

CLIENTS = Path(__file__).parents[3] / ".venv/e2b-clients"


def test_the_javascript_sdk(server, monkeypatch):
    if not CLIENTS.exists():
        pytest.skip("needs `make .venv/e2b-clients`")
    monkeypatch.setenv("PATH", f"{CLIENTS}/node/bin", prepend=os.pathsep)
    code = Path(__file__).with_name("client.mjs").read_bytes()
    argv = [program("node"), "--input-type=module"]
    assert subprocess.check_output(argv, input=code, cwd=CLIENTS) == b"done\n"


@pytest.mark.parametrize(("index", "printed"), [(0, "42\n\n"), (1, "hello\n\n"), (2, "42\n")])
def test_the_guides_programs(server, tmp_path, index, printed):
    (tmp_path / "app.py").write_text("print('hello')")
    (script := tmp_path / "script.py").write_text(guide_code("e2b.md", index))
    assert subprocess.check_output([sys.executable, script], text=True) == printed


def test_https_with_the_operators_key(start_server, tmp_path):
    key, certificate, token = tmp_path / "key", tmp_path / "certificate", "e2b_" + "ab" * 20
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext"
    command = [program("openssl"), "req", *options.split(), "subjectAltName=IP:127.0.0.1"]
    command += ["-addext", "basicConstraints=CA:FALSE", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    flags = "--certificate", certificate, "--certificate-key", key
    server = start_server(*flags, env={"AGENTENV_TOKEN": token})
    assert (server.key, server.url[:8]) == (token, "https://")
    code = "import e2b; print(e2b.Sandbox.create().commands.run('echo x').stdout, end='')"
    assert run_python(code, env=os.environ | {"SSL_CERT_FILE": str(certificate)}) == "x\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--api e2b --host 0.0.0.0", "pass --certificate"),
        ("--api e2b --certificate missing", "Could not load the certificate"),
        ("--api e2b --registry https://docker.io", "--registry takes a host"),
        ("--api e2b --tasks a", "--api e2b has no --tasks"),
        ("--ray", "--api openenv has no --ray"),
        ("--warm 1", "--api openenv has no --warm"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, flags, cause):
    argv = [sys.executable, "-m", "agentenv", "serve", "--backend=namespace", "--port=0"]
    argv += [*flags.split(), *(["--state", tmp_path] if "e2b" in flags else [])]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
