import random
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import agentenv
from agentenv._host import fsspec_store
from agentenv._host.object_store import CHUNK_BYTES, Folder, open_store
from tests.support import AMPLE, free_port, start_python

isolated = pytest.mark.isolated
LARGE = random.Random(0).randbytes(CHUNK_BYTES + 1000)


@pytest.fixture(params=["folder", "driver", pytest.param("s3", marks=isolated)])
def url(request, s3_server, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").url
    return f"{'local://' * (request.param == 'driver')}{tmp_path}/store"


@pytest.fixture
def store(url):
    return open_store("path", url)


@pytest.fixture
def bucket(s3):
    return open_store("path", s3.url)


def content(store, name):
    return b"".join(store.chunks(name))


@pytest.mark.parametrize("size", [0, 5, CHUNK_BYTES, len(LARGE)])
def test_an_object_replaces_the_last_of_its_name(store, size):
    store.write("a/b [c]*", [b"old"])
    data = memoryview(LARGE)[:size]
    store.write("a/b [c]*", [data[:3], b"", data[3:]])
    assert content(store, "a/b [c]*") == LARGE[:size]
    assert store.sizes("a") == {"b [c]*": size}


def test_reads_at_and_past_the_end(store):
    store.write("ten", [b"0123456789"])
    ranges = {(2, 3): b"234", (8, 1 << 40): b"89", (10, 1): b"", (99, 5): b"", (3, 0): b""}
    assert {each: store.read("ten", *each) for each in ranges} == ranges
    for size in (0, 1):
        with pytest.raises(FileNotFoundError, match="missing"):
            store.read("missing", 0, size)


def test_listing_and_removing(store):
    assert store.sizes("") == {}
    for name in ("top", "a/one", "a/*", "a/deep/two", "ab/three"):
        store.write(name, [b"x"])
    assert (store.sizes(""), store.sizes("a")) == ({"top": 1}, {"one": 1, "*": 1})
    store.remove([])
    store.remove(["a/*", "a/never", "no/folder"])
    assert (store.sizes("a"), store.sizes("no")) == ({"one": 1}, {})


def test_threads_share_a_store(store):
    def round_trip(number):
        store.write(f"new/folder/{number}", [b"%d" % number])
        return int(content(store, f"new/folder/{number}"))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(round_trip, range(16))) == list(range(16))


@pytest.mark.parametrize("size", [5, len(LARGE)])
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_error_of_the_chunks_changes_nothing(store, s3_server, size, kind):
    def chunks():
        yield LARGE[:size]
        raise kind("mine")

    store.write("name", [b"old"])
    with pytest.raises(kind, match=r"^mine$"):
        store.write("name", chunks())
    assert (store.sizes(""), content(store, "name")) == ({"name": 3}, b"old")
    assert not (store.url.startswith("s3") and s3_server.unfinished_uploads())


def test_a_killed_writer_changes_nothing(store, url):
    store.write("name", [b"old"])
    code = f"""
        import os
        from agentenv._host.object_store import open_store
        def chunks():
            yield bytes({4 * CHUNK_BYTES})
            os.kill(os.getpid(), 9)
        open_store("path", {url!r}).write("name", chunks())
    """
    with start_python(code) as writer:
        assert writer.wait() == -9
    assert content(store, "name") == b"old"
    assert [name for name in store.sizes("") if not name.endswith(".draft")] == ["name"]


@isolated
def test_small_calls_are_one_request_each(bucket, s3):
    bucket.write("a/name", [b"x"] * 1000)
    content(bucket, "a/name"), bucket.sizes("a"), bucket.sizes("missing")
    assert [each.line.split()[0] for each in s3.requests] == ["PUT", "GET", "GET", "GET"]
    assert s3.requests[0].uploaded == s3.requests[1].downloaded == 1000


@isolated
def test_removing_is_batched(bucket, s3):
    for name in ("0", "1500"):
        bucket.write(name, [b"x"])
    s3.reset()
    bucket.remove([str(number) for number in range(1501)])
    assert (len(s3.requests), bucket.sizes("")) == (2, {})


@isolated
@pytest.mark.heavy
def test_a_listing_of_several_pages(bucket):
    names = [str(number) for number in range(1100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: bucket.write(name, [b"x"]), names))
    assert bucket.sizes("") == dict.fromkeys(names, 1)


@isolated
@pytest.mark.parametrize(
    "how", [{"status": 500}, {"status": 503}, {"cut": "request"}, {"cut": "response"}], ids=str
)
def test_passing_failures_are_retried(bucket, s3, how):
    patterns = ("PUT .*small", "partNumber=1", "GET .*small", "GET .*large", "list-type")
    faults = [s3.inject(pattern, times=1, **how) for pattern in patterns]

    def round_trip(name, data):
        bucket.write(name, [data])
        return content(bucket, name) == data

    with ThreadPoolExecutor() as pool:  # so that the pauses overlap
        assert all(pool.map(round_trip, ["small", "large"], [b"small", LARGE]))
    assert bucket.sizes("") == {"small": 5, "large": len(LARGE)}
    assert all(each.hits for each in faults)


@isolated
@pytest.mark.parametrize("pattern", ["partNumber=2", "POST .*uploadId"])
def test_a_failed_upload_is_aborted(bucket, s3, pattern):
    s3.inject(pattern, status=500)
    with pytest.raises(OSError, match=f"{s3.url}/large: .*InternalError"):
        bucket.write("large", [LARGE])
    assert (bucket.sizes(""), s3.unfinished_uploads()) == ({}, [])


@isolated
def test_a_read_that_is_always_cut_off_raises(bucket, s3):
    bucket.write("name", [bytes(1000)])
    s3.inject("GET", cut="response")
    with pytest.raises(OSError, match=r"/name: .*not completed"):
        bucket.read("name", 0, 1000)


@isolated
@pytest.mark.parametrize(
    ("how", "said"), [({"delay": AMPLE}, "Timeout"), ({"status": 403}, "AccessDenied")]
)
def test_lasting_failures_are_named(bucket, s3, monkeypatch, how, said):
    if "delay" in how:
        monkeypatch.setattr(fsspec_store, "REQUEST_SECONDS", 0.1)
    s3.inject("", **how)
    for call in (
        lambda: bucket.write("name", [b"x"]),
        lambda: bucket.write("name", [LARGE]),
        lambda: bucket.read("name", 0, 1),
        lambda: bucket.sizes(""),
        lambda: bucket.remove(["name"]),
    ):
        with pytest.raises(OSError, match=f"{s3.url}.*{said}"):
            call()


@isolated
def test_a_missing_bucket_is_not_an_empty_folder(s3):
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        open_store("path", "s3://no-such-bucket/prefix").sizes("")


def test_a_driver_that_neither_retries_nor_notices_a_short_read(tmp_path, monkeypatch):
    store, cat_file = open_store("path", f"local://{tmp_path}"), LocalFileSystem.cat_file
    store.write("name", [b"whole"])
    lengths = iter([2, 5, 2, 2, 2])
    monkeypatch.setattr(fsspec_store, "_RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(
        LocalFileSystem, "cat_file", lambda *args, **ends: cat_file(*args, **ends)[: next(lengths)]
    )
    assert store.read("name", 0, 9) == b"whole"
    with pytest.raises(OSError, match="gave 2 bytes of 5"):
        store.read("name", 0, 9)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in the driver
@pytest.mark.parametrize("password", ["hunter2", "hunter2/x@y", "hunter2%2F"])
@pytest.mark.parametrize("scheme", ["ftp", "local", "unknown"])
def test_no_message_has_the_password(scheme, password, monkeypatch):
    monkeypatch.setattr(fsspec_store, "_RETRY_PAUSES", ())
    url = f"{scheme}://me:{password}@127.0.0.1:{free_port()}/folder"
    with pytest.raises((OSError, agentenv.ArgumentError), match=f"{scheme}://") as caught:
        open_store("path", url).read("name", 0, 1)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(agentenv.HostError, match=r"path needs .*Install s3fs"):
        open_store("path", "s3://bucket")
    monkeypatch.delitem(sys.modules, fsspec_store.__name__)
    monkeypatch.setitem(sys.modules, fsspec.__name__, None)
    with pytest.raises(agentenv.HostError, match=r"\[remote\]"):
        open_store("path", "s3://bucket")
    assert isinstance(open_store("path", f"file://{tmp_path}"), Folder)
