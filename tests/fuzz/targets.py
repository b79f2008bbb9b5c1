"""Our Python parsers. Each target raises only if its parser did what it must not.

python -m tests.fuzz.targets NAME [LIBFUZZER'S FLAGS]
"""

import asyncio
import csv
import io
import ipaddress
import json
import math
import os
import re
import socket
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from xml.sax.saxutils import escape

if __name__ == "__main__":
    import atheris

    atheris.instrument_imports(include=["agentenv", "h11"]).__enter__()

from agentenv import Task, TaskError, load_tasks
from agentenv._core import lib
from agentenv._host.filetree import FileTree, Node
from agentenv._host.network_rules import Allowlist
from agentenv.builder import dockerfile, words
from agentenv.envs.guest.analysis.delimited import read_delimited
from agentenv.envs.guest.analysis.tables import decode
from agentenv.envs.rest_api.messages import read_response
from agentenv.errors import GuestFileError, ImageError, MachineError
from agentenv.evaluation.ansi import to_html
from agentenv.integrations.e2b.accounts import parse_users
from agentenv.integrations.e2b.errors import ApiError
from agentenv.integrations.e2b.filesystem import Record
from agentenv.integrations.e2b.routes import bodies, connect, forms, processes
from agentenv.machines.guest import records
from agentenv.machines.guest.waiting import run_blocking
from agentenv.machines.network import forwarding, proxy, pump
from agentenv.sandbox import files, transfers
from agentenv.tasks.grading.reports import read_reward_file
from agentenv.tasks.grading.scores import grade_verdict

ALLOWED = Allowlist.parse(["example.com", "*.example.org:443", "192.0.2.0/24", "[2001:db8::1]:80"])
LISTED = Task("", verify="true", fail_to_pass=["m.py::a"], pass_to_pass=["b"])
ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


def dockerfiles(data):
    with suppress(ImageError):
        for instruction in dockerfile.parse(data.decode(errors="replace")):
            assert str(instruction).startswith("line ")
            for word in instruction.json_words or words.split(instruction.text):
                words.expand(word, {"A": "a $B", "E": ""})
            for heredoc in instruction.heredocs:
                words.expand(heredoc.body, {"A": "a"}, as_heredoc=True)


def proxy_requests(data):
    """The proxy's own steps, between two socket pairs. Nothing is looked up or connected to."""

    async def carry():
        (guest, near), (far, site) = socket.socketpair(), socket.socketpair()
        client, server = forwarding.Peer(near), forwarding.Peer(far, forwarding.h11.CLIENT)
        server.address = ipaddress.ip_address("127.0.0.1")  # so that its requests are parsed
        with guest, client, server, site:
            for end, said in (
                (guest, data[:8192]),
                (site, data[:8192].partition(b"|")[2] or ANSWER),
            ):
                end.sendall(said)
                end.shutdown(socket.SHUT_WR)
            try:
                if request := await client.next_request():
                    host, port, path = proxy.parse_target(request.method, request.target)
                    if ALLOWED.admits_host(host, port):
                        assert "example." in host or host[0] in "12:0", host
                    if request.method == b"CONNECT":
                        await forwarding.tunnel(client, server, lambda: "id")
                    else:
                        await forwarding.forward(client, server, request, path, "id")
            except forwarding.Refusal as refusal:
                await client.refuse(refusal)
            finally:
                pump.stop()

    asyncio.run(asyncio.wait_for(carry(), 10))


def guest_records(data):
    tree = FileTree()
    with tempfile.NamedTemporaryFile() as spool, suppress(MachineError, ImageError):
        records.apply(tree, [data], Path(spool.name))
        for path, node in tree.root.walk():
            assert not {"..", "."} & set(path.split("/"))
            assert node.size > 1 << 16 or not node.is_file or len(node.read()) == node.size


def guest_archives(data):
    """A download is refused, or else stays inside its target."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "archive").open("w+b") as archive:
        archive.write(b"/a\0" + len(data).to_bytes(4, sys.byteorder) + data)
        with suppress(MachineError, GuestFileError):
            top, target = transfers.read_archive(archive, "/a"), Path(folder, "target").resolve()
            if sum(node.size for _, node in top.walk()) < 1 << 16:
                transfers.extract(top, target)
                made = [os.path.realpath(path) for path in target.rglob("*")]
                assert all(Path(path).is_relative_to(target) for path in made)
        assert set(os.listdir(folder)) <= {"archive", "target"}


def guest_texts(data):
    with suppress(MachineError):
        assert all(entry.path.count("/") == 2 for entry in files.parse_listing(data, "/a"))
    read_response(data)


def reward_files(data):
    """With lists, nothing is a fault, and only a pass of each listed test is paid."""
    reply = SimpleNamespace(data=data, arg=len(data), status=0, has_reward=True)
    reply.failed = reply.timed_out = reply.signalled = False
    plain, listed = (grade_verdict(task, reply, "", True) for task in (Task(""), LISTED))
    assert math.isfinite(plain.score)
    assert not listed.error
    assert listed.score == (listed.tests["m.py::a"] == listed.tests["b"] == "passed")
    (plain.reason + listed.reason + "".join(listed.tests)).encode()


def report_texts(data):
    """Whatever a test is called, and whatever it prints, the test after it is read."""
    text = data.decode(errors="replace")
    escaped = escape(text, {'"': "&quot;"})
    references = "".join(f"&#{ord(each)};&#x{ord(each):X};" for each in text)
    junit = (
        f'<a><testcase name="a{escaped}"><failure>{escaped}{references}'
        f"<![CDATA[{text.replace(']]>', ']]]]><![CDATA[>')}]]></failure></testcase>"
        '<testcase name="b"/></a>'
    )
    name = text.replace("\\", "\\\\").replace("#", "\\#").replace("\n", " ")
    output = text.replace("\n", "\n    ")
    tap = f"not ok 1 - a{name}\n  ---\n  error: |\n    {output}\n  ...\nok 2 - b\n1..2\n"
    tests = [{"name": f"a{text}", "status": "failed"}, {"name": "b", "status": "passed"}]
    ctrf = json.dumps({"results": {"summary": {"tests": 2, "passed": 1}, "tests": tests}})
    for written in (junit, tap, ctrf):
        report = read_reward_file(written.encode())
        assert report.share == 0.5
        assert [case.status for case in report.cases] == ["failed", "passed"]
        assert report.cases[1].name == "b"


def task_files(data):
    """The first byte says which of a folder's files this is."""
    files = {
        "task.toml": b"[environment]",
        "instruction.md": b"",
        "environment/Dockerfile": b"",
        "tests/test.sh": b"",
        "tests/sub/a": b"",
        "steps/a/instruction.md": b"",
    }
    names = ["task.toml", "environment/docker-compose.yaml", "tests/.harborignore", "task.yaml"]
    if (name := names[sum(data[:1]) % 4]) == "task.yaml":
        files.clear()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for path, content in (files | {name: data[1:]}).items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(content)
        with suppress(TaskError):
            assert isinstance(load_tasks(folder)[0].instruction, str)


def tables(data):
    with suppress(ValueError, csv.Error), warnings.catch_warnings(action="ignore"):
        assert len(read_delimited(decode(data))) <= len(data)


def terminal_output(data):
    """No text becomes a tag, but for our own spans of colour."""
    html = to_html(data.decode(errors="surrogateescape"))
    assert not set("<>\x1b") & set(re.sub(r'<span style="[-\w:#;.]*">|</span>', "", html))


def e2b_messages(data):
    """A client's frames and forms, and what a guest's `envd` prints."""
    with suppress(ApiError):
        for message in connect.take_frames(bytearray(data)):
            bodies.parse(processes._Start, message)

    async def body():
        yield data

    with suppress(ApiError):
        form = forms.read_form("multipart/form-data; boundary=b", body(), spool := io.BytesIO())
        assert all(part.start <= part.end <= spool.tell() for part in run_blocking(form))
    with suppress(ApiError):
        json.dumps(Record.parse(data).as_entry({}, {}), allow_nan=False)
    for user in parse_users(data.decode(errors="replace")):
        assert user.resolve("a").startswith("/")


def _some_records():
    file, link = Node.file(b"data"), Node(0o120777, target="../a")
    entries = [
        ("/a", Node.directory()),
        ("/a/f", file),
        ("/h", file),
        ("/a/l", link),
        ("/a/l/x", Node.file(b"")),
    ]
    return b"".join(records.encode(entries)) + records.record(lib.WIRE_RECORD_REMOVE, "/h", file)


# Where each fuzzer starts. Whatever one finds is added here.
SEEDS = {
    dockerfiles: [
        b'# syntax=x\nFROM a AS b\nENV A="${B:-c}" \\\n D=\'e\'\nCOPY --from=b ["a", "b"]\n',
        b"RUN <<-'A' cat << B\n\tx\nA\n${A:?no}\nB\n",
    ],
    proxy_requests: [
        b"GET http://example.com/a?b HTTP/1.1\r\nHost: a\r\nProxy-Authorization: Basic x\r\n\r\n",
        b"POST http://[2001:db8::1]/ HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n"
        b"Expect: 100-continue\r\n\r\n1\r\na\r\n0\r\n\r\n|HTTP/1.1 100 \r\n\r\n" + ANSWER,
        b"CONNECT a.example.org:443 HTTP/1.1\r\nHost: a\r\n\r\nhello",
    ],
    guest_records: [_some_records()],
    guest_archives: [_some_records()],
    e2b_messages: [
        connect.frame({"process": {"cmd": "a", "envs": {"b": "c"}}, "pty": {"size": {"rows": 1}}}),
        b"P/a\0S41471 33188 1 0 0 86400 5\0L/b\0Mk=v",
        b'--b\r\nContent-Disposition: form-data; name=file; filename="a"\r\n\r\nb\r\n--b--',
        b"user:x:1000:1000::/home/user:/bin/bash\n",
    ],
    guest_texts: [
        b"41471 1 0 0 86400 5\0link\0b\0",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
    ],
    reward_files: [
        b'{"results": {"summary": {"passed": 1, "tests": 2}, "tests": [{"name": "b"}]}}',
        b'<a><testcase classname="m" name="a"/><testcase name="b"><error/></testcase></a>',
        b"1..2\nok 1 - m.py::a\nok 2 b # SKIP\n",
        b'{"a": 0.5, "reward": true}',
        b'{"results": {"summary": {"passed": 1, "tests": 1}, "tests": [{"name": "b\\\\\\"[", '
        b'"suite": ["s"], "status": "passed"}]}}',
        b'<?xml version="1.0"?><!DOCTYPE a><testsuites name="jest tests" tests="1" errors="1">'
        b'<testsuite name="s"><testcase name="b" classname="c"><skipped type="todo">&#x1B;\x1b]]>'
        b"<![CDATA[<!ENTITY]]></skipped></testcase></testsuite></testsuites>"
        b"<a><!-- tests 2 --><!-- pass 1 --></a>",
        b"    ok 1 - b \\# c\n      ---\n      duration_ms: 1\n      ...\n    1..1\nnot ok 1 - s\n"
        b"  ---\n  type: 'suite'\n  ...\nok 2 # time=1 {\n    1..2\n    ok - d # TODO\n}\n1..2\n"
        b"Bail out!",
    ],
    report_texts: [b'\x1b]]><![CDATA[<?xml "&#1;\\ # SKIP {\n...\nok 3\r\n\xef\xbf\xbf[{'],
    task_files: [
        b'\0artifacts = ["/a", {source = "/b"}]\n[[steps]]\nname = "a"\nmin_reward = {a = 1}\n'
        b'healthcheck = {command = "a", retries = 1}\nverifier.environment.env.A = "${B:-c}"',
        b'\0[agent]\ntimeout_sec = 1\n[environment]\ncpus = 0.5\nnetwork_mode = "allowlist"\n'
        b'allowed_hosts = ["a.b"]',
        b"\1services:\n main: {build: {context: .}, environment: [A=b], command: a 'b', image: c}",
        b"\2sub/\n!*.sh\n/[a-c]**\n[b-a]",
        b"\3instruction: a\nverify: b\nfail_to_pass: [c]\nlimits: {vcpus: 1}\nfiles: {a: b}",
    ],
    tables: [b'Title\n\nname;price\n"a\nb";1.200,5\nth\xe9;2,50\n', b"price\n2,5\n13,25\n"],
    terminal_output: [b"\x1b[1;38;2;1;2;3m<a>\x1b[0m\rb\x08\x1b]8;;x\x07\x1b[48;5;9mc\n"],
}

if __name__ == "__main__":
    target = globals()[sys.argv.pop(1)]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], target)
        atheris.Fuzz()
