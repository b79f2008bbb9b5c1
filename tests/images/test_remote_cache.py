"""Hosts are homes with caches of their own, which share only `AGENTENV_REMOTE_CACHE`."""

import itertools
import os
import random
import shutil
from pathlib import Path

import pytest

import agentenv
from agentenv._host.network_rules import Allowlist
from agentenv._host.object_store import Folder, open_store
from agentenv._host.userns.files import remove_guest_files
from agentenv._host.userns.ids import choose_id_map
from agentenv.builder.options import BuildOptions
from agentenv.images import bootstrap, oci
from agentenv.images.cache import claim, layer_objects, remote
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.sandbox.resolution.images import find_image, prepared
from tests.images.layers import assert_is_sound, name_in, tar_of
from tests.support import AMPLE, eventually, start_python, write_files

OPTIONS = BuildOptions("namespace")
# No two runs of it give the same layer.
DOCKERFILE = "FROM agentenv/minimal\nCOPY data /\nRUN cat /proc/sys/kernel/random/uuid >/name"


@pytest.fixture
def new_host(own_cache, monkeypatch, at_the_end):
    numbers = itertools.count()

    def new_host():
        monkeypatch.setenv("AGENTENV_HOME", str(home := own_cache.with_name(f"{next(numbers)}")))
        at_the_end(remove_guest_files, home, choose_id_map())
        remote._open.cache_clear()
        return home

    return new_host


@pytest.fixture
def share(monkeypatch):
    def share(location):
        monkeypatch.setenv(remote.VARIABLE, str(location))
        return open_store("", location)

    return share


@pytest.fixture
def folder(share, tmp_path):
    return share(tmp_path / "remote").path / "v1"


@pytest.fixture
def build(new_host, tmp_path):
    """On a new host, from a checkout with its own path and times. Gives the image's layers."""

    def build(dockerfile=DOCKERFILE, data="data", **options):
        files = {"Dockerfile": dockerfile, "data": data}
        context = write_files(tmp_path / f"checkout-{new_host().name}", files)
        os.utime(context / "data", (0, random.randrange(1 << 30)))
        return find_image(str(context), BuildOptions("namespace", **options)).layers

    return build


def start_host(home, image, before=""):
    code = f"""
        from agentenv.builder.options import BuildOptions
        from agentenv.sandbox.resolution.images import find_image
        {before}
        print(find_image({str(image)!r}, BuildOptions("namespace")).id)
    """
    return start_python(code, env=os.environ | {"AGENTENV_HOME": str(home)})


def test_a_registrys_layers_are_converted_once(location, share, push, new_host, monkeypatch):
    objects, image = share(location), push({"name": "first"}, {"name": "pulled"})
    assert name_in(image) == "pulled"  # Its layers are now trees.
    home = new_host()
    monkeypatch.setattr(oci, "_read_layer", None)
    assert name_in(image) == "pulled"
    assert_is_sound(home)
    assert (len(objects.sizes("v1/layers")), objects.sizes("v1/claims")) == (3, {})


def test_steps_are_taken_only_where_they_would_give_the_same(folder, build):
    first = build()
    assert build() == first
    assert {path.name for path in folder.glob("layers/*")} == set(first[1:])  # not the base's
    assert build(data="other")[1] != first[1]
    with_network = build(network=Allowlist.parse(["a.example", "b.example"]))
    assert (with_network[:2], with_network[2] != first[2]) == (first[:2], True)
    assert build(network=Allowlist.parse(["b.example", "a.example"])) == with_network
    assert first != build(refresh=True) == build()


@pytest.mark.heavy
def test_a_rows_image_is_prepared_once(folder, new_host):
    def prepare():
        new_host()
        script = "cat /proc/sys/kernel/random/uuid >/name"
        return prepared(find_image("minimal", OPTIONS), [script], OPTIONS)

    assert prepare() == prepare()


@pytest.mark.parametrize(("login", "runs"), [("", 1), ("me:secret@", 2)])
def test_a_root_is_bootstrapped_once_unless_its_sources_have_a_login(
    folder, new_host, monkeypatch, login, runs
):
    made = []  # mmdebstrap itself needs a mirror.
    monkeypatch.setattr(bootstrap, "_host_sources", lambda _: [f"deb http://{login}a.example/ x y"])
    monkeypatch.setattr(bootstrap, "_run", lambda *args: made.append(tar_of(args[2], {"a": "b"})))
    for _ in range(2):
        new_host()
        with leasing():
            assert files_of(bootstrap.bootstrap("sid")).get("/a").read() == b"b"
    assert (len(made), folder.exists()) == (runs, not login)


def test_a_build_with_a_secret_shares_nothing(folder, build):
    dockerfile = """FROM agentenv/minimal AS first
        RUN --mount=type=secret,id=key cat /run/secrets/key >/leak
        FROM scratch
        COPY --from=first /leak /"""
    build(dockerfile, secrets={"key": b"secret"})
    assert not folder.exists()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def swap_with_another(path):
    shutil.copy(next(each for each in path.parent.iterdir() if each != path), path)


@pytest.mark.parametrize("kind", ["layers", "results"])
@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, swap_with_another, Path.unlink, lambda path: os.truncate(path, 30)],
    ids=["altered", "swapped", "missing", "short"],
)
def test_what_is_damaged_is_replaced(folder, build, kind, damage, caplog):
    dockerfile, data = "FROM scratch\nCOPY data /a\nCOPY data /b", random.Random(0).randbytes(9999)
    first = build(dockerfile, data)
    top = next(each for each in folder.glob("results/*") if first[1] in each.read_text())
    damage(top if kind == "results" else folder / "layers" / first[1])

    second = build(dockerfile, data)
    assert_is_sound(Path(os.environ["AGENTENV_HOME"]))
    assert (second[0], second[1] != first[1]) == (first[0], True)
    assert ("is damaged" in caplog.text) == (damage is not Path.unlink)
    assert build(dockerfile, data) == second


def test_hosts_that_start_together_build_once(location, share, new_host, tmp_path):
    objects = share(location)
    write_files(context := tmp_path / "context", {"Dockerfile": DOCKERFILE, "data": "data"})
    hosts = [start_host(new_host(), context) for _ in range(3)]
    ids = {host.communicate()[0] for host in hosts}
    assert [each[:7] for each in ids] == ["sha256:"]
    assert (len(objects.sizes("v1/layers")), objects.sizes("v1/claims")) == (2, {})


def test_a_claim_lasts_for_as_long_as_its_owner(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 0.06)
    objects, now = Folder(tmp_path), [0]
    owner, rival = (claim.Claim(objects, "claims", "key") for _ in range(2))
    monkeypatch.setattr(claim, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    assert owner.try_to_take()
    for _ in range(3):
        assert not rival.try_to_take()
        size = objects.sizes("claims")[owner._name]
        eventually(lambda: objects.sizes("claims")[owner._name] > size)  # noqa: B023
        now[0] += 100
    owner.release(AMPLE)
    assert rival.try_to_take()
    rival.release(AMPLE)
    assert objects.sizes("claims") == {}


@pytest.mark.heavy
def test_a_host_that_is_killed_in_an_upload_is_replaced(
    location, share, new_host, tmp_path, monkeypatch, caplog
):
    objects = share(location)
    files = {"Dockerfile": "FROM scratch\nCOPY data /", "data": os.urandom(17 << 20)}
    context = write_files(tmp_path / "context", files)
    dying = (
        "import itertools, os; from agentenv.images.cache import layer_objects as o; "
        "real, kill = o._compressed, iter(lambda: os.kill(os.getpid(), 9), 0); "
        "o._compressed = lambda digest: itertools.chain(real(digest), kill)"
    )
    with start_host(new_host(), context, dying) as host:
        assert host.wait() == -9
    assert (len(objects.sizes("v1/claims")), objects.sizes("v1/results")) == (1, {})

    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 0.3)
    new_host()
    image = find_image(str(context), OPTIONS)
    assert (objects.sizes("v1/claims"), caplog.text) == ({}, "")
    new_host()
    with leasing():
        layer_objects.take_layer(objects, *image.layers, "v1/layers")
        assert files_of(image).get("/data").read() == files["data"]


@pytest.mark.isolated
@pytest.mark.parametrize(
    ("pattern", "how", "is_taken"),
    [
        ("", {"delay": AMPLE}, False),
        ("", {"status": 403}, False),
        ("GET .*/layers/", {"status": 500}, False),
        ("PUT|POST|DELETE", {"status": 403}, True),
        ("PUT .*/layers/", {"status": 403}, True),
    ],
    ids=["silent", "closed", "failing", "read-only", "full"],
)
def test_a_store_that_fails_costs_one_warning(
    s3, share, build, monkeypatch, caplog, pattern, how, is_taken
):
    share(s3.url)
    first = build(dockerfile := "FROM scratch\nCOPY data /a")
    if "delay" in how:
        monkeypatch.setattr(remote, "ANSWER_SECONDS", 0.2)
    s3.inject(pattern, **how)
    second = build(f"{dockerfile}\nCOPY data /b\nCOPY data /c")
    assert (len(second), second[0] == first[0]) == (3, is_taken)
    (warning,) = caplog.messages
    assert f"the remote cache {s3.url}" in warning


def test_a_file_in_place_of_the_folder_costs_a_warning(share, build, tmp_path, caplog):
    share(write_files(tmp_path, {"file": ""}) / "file")
    assert len(build("FROM scratch\nCOPY data /")) == 1
    assert "Not a directory" in caplog.text


def test_a_url_with_no_driver_is_refused(build, monkeypatch):
    monkeypatch.setenv(remote.VARIABLE, "s4://bucket")
    with pytest.raises(agentenv.ArgumentError, match="AGENTENV_REMOTE_CACHE has s4://"):
        build("FROM scratch\nCOPY data /")
