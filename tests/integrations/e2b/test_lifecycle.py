"""Listings, time-outs, pauses, forks and snapshots, and what of them outlasts the server."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from e2b import (
    NotFoundException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    Template,
)

from agentenv.integrations.e2b.store import Store
from tests.support import eventually, free_port

pytestmark = pytest.mark.isolated

SAMPLES = Path(__file__).parents[2] / "compatibility"


def pages(**options):
    paginator = Sandbox.list(**options)
    while paginator.has_next:
        yield [info.sandbox_id for info in paginator.next_items()]


def test_listings_filter_and_page(server):
    odd = {"a b&=%25": "ü +/%41"}
    ids = [Sandbox.create("small", metadata=odd if n % 2 else {}).sandbox_id for n in range(5)]
    assert list(pages(limit=2)) == [[ids[4], ids[3]], [ids[2], ids[1]], [ids[0]]]
    assert list(pages(query=SandboxQuery(metadata=odd))) == [[ids[3], ids[1]]]
    Sandbox.pause(ids[0])
    assert list(pages(query=SandboxQuery(state=[SandboxState.PAUSED]))) == [[ids[0]]]
    assert Sandbox.get_info(ids[1]).metadata == odd
    for year, count in (("0001", 5), ("9999", 0)):
        listed = server.ask("GET", f"/v2/sandboxes?startedAfter={year}-01-01T00:00:00")
        assert len(json.loads(listed.body)) == count
    assert [Sandbox.kill(ids[0]), Sandbox.kill(ids[0])] == [True, False]


def test_a_time_out_kills_or_pauses(server):
    killed = Sandbox.create()
    paused = Sandbox.create(timeout=9000, lifecycle={"on_timeout": "pause", "auto_resume": True})
    paused.files.write("word", "kept")
    end = killed.get_info().end_at
    assert killed.connect(timeout=1).get_info().end_at == end
    killed.set_timeout(0), paused.set_timeout(0)
    eventually(lambda: not killed.is_running())
    with pytest.raises(NotFoundException):
        killed.get_info()
    eventually(lambda: paused.get_info().state == SandboxState.PAUSED)
    assert paused.files.read("word") == "kept"
    info = paused.get_info()
    assert info.state == SandboxState.RUNNING
    assert (info.end_at - info.started_at).total_seconds() >= 8999


def test_a_pause_keeps_processes_and_ends_their_streams(sandbox):
    process = sandbox.commands.run("read word; echo $word", background=True, stdin=True, timeout=0)
    sandbox.pause()
    assert not sandbox.is_running()
    for call in (process.wait, lambda: sandbox.commands.run("true")):
        with pytest.raises(SandboxException, match="is paused"):
            call()
    again = sandbox.connect().commands.connect(process.pid)
    sandbox.commands.send_stdin(process.pid, "kept\n")
    assert again.wait().stdout == "kept\n"


def test_a_watch_holds_up_no_snapshot_and_outlasts_a_pause(sandbox):
    watch = sandbox.files.watch_dir("/tmp")
    assert Sandbox.delete_snapshot(sandbox.create_snapshot().snapshot_id)
    sandbox.pause()
    sandbox.connect().files.make_dir("/tmp/new")
    assert {event.name for event in watch.get_new_events()} == {"new"}


@pytest.mark.new_sdk
def test_forks_are_independent_and_processes_are_refused_by_name(server):
    parent = Sandbox.create(envs={"A": "a"}, metadata={"run": "1"}, memory_mb=300)
    parent.files.write("word", "parent")
    first, second = parent.fork(count=2)
    first.files.write("word", "first")
    assert [each.files.read("word") for each in (parent, first, second)] == [
        "parent",
        "first",
        "parent",
    ]
    assert second.commands.run("echo $A $E2B_SANDBOX_ID").stdout == f"a {second.sandbox_id}\n"
    assert (second.get_info().metadata, second.get_info().memory_mb) == ({"run": "1"}, 300)

    parent.commands.run("sleep 999 &>/dev/null & until pgrep sleep; do :; done")
    with pytest.raises(SandboxException, match=r"cannot carry processes.*sleep.*files alone"):
        parent.fork()
    clone = Sandbox.create(parent.create_snapshot(mode="filesystem").snapshot_id)
    assert clone.commands.run("pgrep sleep || cat word").stdout == "parent"


@pytest.mark.parametrize("is_killed", [False, True], ids=["stopped", "killed"])
def test_what_is_stored_outlasts_the_server(start_server, tmp_path, is_killed):
    first = start_server()
    built = Template.build(Template().from_image("small").run_cmd("echo built >word"), "app")
    paused, running = Sandbox.create("app", envs={"A": "a"}, metadata={"m": "1"}), Sandbox.create()
    paused.commands.run("echo snapshot >>word")
    snapshot = paused.create_snapshot().snapshot_id
    paused.commands.run("echo paused >>word")
    paused.pause()
    building = Template.build_in_background(
        Template().from_image("small").run_cmd("sleep 999"), "b"
    )
    eventually(lambda: len(Template.get_build_status(building).log_entries) == 2)
    first.stop(is_killed=is_killed)
    (orphan := tmp_path / "state/snapshots/half-written").mkdir()

    second = start_server()
    assert second.sandbox_ids() == [paused.sandbox_id]
    assert not Sandbox.kill(running.sandbox_id)
    assert not orphan.exists()
    assert "stopped during the build" in Template.get_build_status(building).reason.message
    assert Template.get_build_status(built).status == "ready"
    resumed = Sandbox.connect(paused.sandbox_id)
    assert (resumed._envd_access_token, resumed.get_info().metadata) == (
        paused._envd_access_token,
        {"m": "1"},
    )
    assert resumed.commands.run("echo $A $(cat word)").stdout == "a built snapshot paused\n"
    assert Sandbox.create(snapshot).files.read("word") == "built\nsnapshot\n"
    assert Sandbox.create("app").files.read("word") == "built\n"

    assert [each.snapshot_id for each in Sandbox.list_snapshots().next_items()] == [snapshot]
    assert [Sandbox.delete_snapshot(snapshot), Sandbox.delete_snapshot(snapshot)] == [True, False]
    assert not [*tmp_path.glob("state/snapshots/*"), *tmp_path.glob("state/sandboxes/*")]


def test_eviction_spares_what_is_stored(start_server, own_cache, tmp_path):
    (aliases := tmp_path / "aliases.toml").write_text('base = "agentenv/minimal"')
    tight = {"AGENTENV_CACHE_LIMIT": "1M", "AGENTENV_ALIASES": str(aliases)}
    first = start_server(env=tight)
    first.expected = ["note: ", "The image cache"]
    Template.build(Template().from_base_image().run_cmd("echo built >word"), "app")
    first.stop()
    code = "import agentenv; agentenv.Sandbox().close()"
    subprocess.run([sys.executable, "-Wignore", "-c", code], env=os.environ | tight, check=True)
    start_server(env=tight).expected = first.expected
    assert Sandbox.create("app").files.read("word") == "built\n"


def test_the_first_formats_records_open_whole(tmp_path, own_cache):
    for samples in SAMPLES.glob("*/e2b"):
        state = shutil.copytree(samples, tmp_path / "state", dirs_exist_ok=True)
    stored = [json.loads(path.read_text())["record"] for path in sorted(state.glob("*/*.json"))]
    store = Store(state)
    store.close()
    opened = [record.model_dump(mode="json") for record in (*store.sandboxes, *store.templates)]
    assert len(stored) == 6
    assert store.load(store.sandboxes[-1].setup.saved).backend == "namespace"
    assert all(old.items() <= new.items() for old, new in zip(stored, opened, strict=True))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-sandboxes", 1], "is 1"),
        (["--min-free-memory", f"{(psutil.virtual_memory().total >> 20) - 1024}M"], "memory"),
    ],
)
def test_a_full_host_answers_429(start_server, flags, cause):
    server = start_server(*flags)
    server.expected = ["The template 'base' is not ready"]
    server.ask("POST", "/sandboxes", {})
    refusal = server.ask("POST", "/sandboxes", {})
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    with pytest.raises(RateLimitException, match=cause):
        Sandbox.create()


@pytest.mark.parametrize("nodes", ["host"], indirect=True)
def test_a_server_that_is_short_of_descriptors_keeps_some_for_those_that_run(start_server):
    server = start_server(prefix=["prlimit", "--nofile=400"])
    while (reply := server.ask("POST", "/sandboxes", {})).status == 201:
        pass
    assert (reply.status, b"short of descriptors" in reply.body) == (429, True)
    sandboxes = [Sandbox.connect(each) for each in server.sandbox_ids()]
    handles = [each.commands.run("cat", stdin=True, background=True) for each in sandboxes[:5]]
    assert {each.commands.run("echo x").stdout for each in sandboxes} == {"x\n"}
    assert all(each.kill() for each in [*handles, *sandboxes])
    eventually(lambda: server.ask("POST", "/sandboxes", {}).status == 201)


def test_a_request_that_is_sent_again_makes_one_sandbox(server):
    headers = {"X-API-Key": server.key, "Idempotency-Key": "once"}
    ids = {
        json.loads(server.ask("POST", "/sandboxes", {}, headers).body)["sandboxID"] for _ in "ab"
    }
    assert list(ids) == server.sandbox_ids()
    server.ask("POST", "/sandboxes", {"templateID": "small"}, headers)
    assert len(server.sandbox_ids()) == 2


def test_metrics_and_warm_pools(start_server, tmp_path, nodes):
    (path := tmp_path / "a.toml").write_text(
        f"[monitoring.metrics]\nport = {(port := free_port())}"
    )
    start_server("--config", path, "--warm", 2)
    sandbox, *_ = [Sandbox.create() for _ in range(3)]
    sandbox.files.write("large", bytes(8 << 20))
    (sample,) = sandbox.get_metrics()
    assert 8 << 20 <= sample.disk_used < sample.disk_total
    assert 0 < sample.mem_used < sample.mem_total == 1 << 30

    def scraped():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            return response.read().decode().splitlines()

    warm = 2.0 * (len(nodes.running) if nodes else 1)
    eventually(lambda: f'agentenv_e2b_sandboxes{{state="warm"}} {warm}' in scraped())
    eventually(lambda: f"agentenv_machines {3 + warm}" in scraped())
    assert {
        'agentenv_e2b_sandboxes{state="running"} 3.0',
        'agentenv_e2b_responses_total{status="201"} 3.0',
        'agentenv_reset_seconds_count{env="e2b"} 3.0',
    } <= set(scraped())
