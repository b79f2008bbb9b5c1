"""What a build's steps are given, and when they are taken from the cache."""

import secrets

import pytest

import agentenv
from agentenv._host.network_rules import Allowlist
from agentenv._host.storage import fingerprint
from agentenv.builder import stage
from agentenv.builder.options import BuildOptions
from agentenv.images.cache import store
from agentenv.images.cache.draft import files_of
from agentenv.images.cache.folders import leasing
from agentenv.images.image import Image
from agentenv.sandbox.resolution.images import find_image
from tests.support import write_files

FIRST_RELEASES_DOCKERFILE = """\
    FROM scratch
    ARG WHO=world
    ENV A=b
    WORKDIR /app
    COPY --chown=1:2 --chmod=750 <<END note
    hello $WHO
    END
    RUN one
    RUN ["two"]
    VOLUME /data
    USER 7
    RUN --mount=type=cache,target=cache --network=default <<END
    #!/bin/three
    END
    COPY <<END /last
    END
"""
# What that release's own code gave, with these digests for its results. Never change them.
FIRST_RELEASES_KEYS = {
    "e62d790b7cabd59797b84eab": "digest1",
    "1a31ec793e70fc2aa7cd7363": "digest2",
    "389ef8410e4de1d2a881af38": "digest3",
}


@pytest.fixture
def build(tmp_path):
    def build(dockerfile, files=(), backend="namespace", **options):
        write_files(tmp_path, {"Dockerfile": dockerfile, **dict(files)})
        return find_image(str(tmp_path), BuildOptions(backend, **options))

    with leasing():
        yield build


def text_of(image, path):
    return files_of(image).get(path).read().decode()


def names_in(image, path):
    return sorted(files_of(image).get(path).children)


@pytest.mark.heavy_when_emulated
def test_mounts_hide_the_images_files_and_leave_nothing(build, backend, many_ids):
    dockerfile = f"""\
        FROM scratch AS other
        COPY --chmod=+x src/a /deep/tool
        FROM agentenv/minimal
        COPY old /w/covered/
        COPY old /w/scratch/
        COPY old /w/file
        COPY old /proc/loadavg
        WORKDIR /w
        RUN --mount=source=src,target=covered \\
            --mount=type=bind,from=other,src=/deep/tool,dst=/w/file \\
            --mount=target=/w/new/er/all,rw \\
            --mount=type=tmpfs,target=scratch \\
            --mount=source=src,target=/w/outer --mount=type=cache,target=/w/outer/cache \\
            --mount=type=secret,id=key,mode=0440,uid=7,gid=8,target=/w/shared/key \\
            --mount=type=secret,id=key,env=KEY --mount=type=secret,id=none <<END
        exec >/w/log 2>&1 # {secrets.token_hex()}
        echo covered/* scratch/* new/er/all/* /run/secrets/* "$KEY" $(cat shared/key)
        stat -c %a file; stat -c %a:%u:%g shared/key
        for path in covered/x file shared/key; do touch $path 2>&- && echo wrote $path; done
        touch scratch/x new/er/all/x outer/cache/x shared/mine
        ln new/er/all/old kept
        END
    """
    files = {"old": "old", "src/a": "a", ".dockerignore": "Dockerfile\n.dockerignore"}
    image = build(dockerfile, files, backend, secrets={"key": b"open"}, mem_size_mib=256)
    assert text_of(image, "/w/log").splitlines() == [
        "covered/a scratch/* new/er/all/old new/er/all/src /run/secrets/* open open",
        *["755", "440:7:8" if many_ids else "440:0:0"],
    ]
    assert [path for path, _ in files_of(image).get("/w").walk("")][1:] == [
        *["covered", "covered/old", "file", "kept", "log"],
        *["scratch", "scratch/old", "shared", "shared/mine"],
    ]
    assert {text_of(image, f"/w/{name}") for name in ("covered/old", "file", "kept")} == {"old"}


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--mount=tagret=/a", "no option 'tagret'; did you mean 'target'"),
        ("--mount=target=/a,rw=maybe", "rw must be true or false"),
        ("--mount=source=outside,target=/a", "'outside' is not among the files"),
        ("--mount=type=tmpfs,target=/", "cannot have the target '/'"),
        ("--mount=type=tmpfs,target=/proc/a", "cannot have the target '/proc/a'"),
        ("--mount=target=/a --mount=type=tmpfs,target=/a/Dockerfile/b", "lies below a file"),
        ("--mount=type=secret", "needs an id or a target"),
        ("--mount=type=secret,id=a,mode=9", "mode must be octal"),
        ("--mount=type=secret,id=a,env=A", "has a NUL"),
        ("--network=host", "--network=host is not supported"),
    ],
)
def test_a_bad_flag_of_run_is_named(build, own_cache, tmp_path, flag, complaint):
    (tmp_path / "outside").symlink_to("/etc/passwd")
    with pytest.raises(agentenv.ImageError, match=f"line 2.*{complaint}"):
        build(f"FROM scratch\nRUN {flag} true", secrets={"a": b"\0"})


def test_a_secret_is_nowhere_in_the_cache_and_is_needed_once(build, own_cache):
    dockerfile = """\
        FROM agentenv/minimal
        RUN ln -s /opt /link
        RUN --mount=type=secret,id=a,required --mount=type=secret,id=a,env=A,target=/link/a \\
            echo $(cat /run/secrets/a /opt/a | wc -c) ${#A} $(stat -c %a /opt/a) >/out
    """
    with pytest.raises(agentenv.ImageError, match=r"line 3.*the secret 'a' is required"):
        build(dockerfile)
    value = secrets.token_hex(16).encode()
    image = build(dockerfile, secrets={"a": value})
    assert text_of(image, "/out") == "64 32 400\n"
    assert not files_of(image).get("/run/secrets")
    files = [path for path in own_cache.rglob("*") if path.is_file() and not path.is_symlink()]
    assert [path for path in files if value in path.read_bytes()] == []
    assert build(dockerfile) == image


def test_only_the_steps_from_a_change_onwards_run_again(build, own_cache, monkeypatch):
    dockerfile = """\
        FROM agentenv/minimal
        RUN echo ${http_proxy:+proxy} >/out
        RUN --network=none --mount=source=in,target=/in cat /in >>/out; echo "[$http_proxy]" >>/out
        WORKDIR /etc
    """
    derived, derive = [], stage._derive
    monkeypatch.setattr(stage, "_derive", lambda *given: derived.append(1) or derive(*given))

    def outcome(files):
        derived.clear()
        image = build(dockerfile, files, network=Allowlist.parse(["127.0.0.1"]))
        return text_of(image, "/out"), len(derived)

    assert outcome({"in": "one"}) == ("proxy\none[]\n", 2)
    assert outcome({"unrelated": ""}) == ("proxy\none[]\n", 0)
    assert outcome({"in": "two"}) == ("proxy\ntwo[]\n", 1)


def test_the_first_releases_results_are_found(build, own_cache, monkeypatch):
    def recall(key):
        return Image(FIRST_RELEASES_KEYS[fingerprint(key)])

    monkeypatch.setattr(store, "recall", recall)
    monkeypatch.setattr(store, "remember", lambda _key, image, **_: image)
    assert build(FIRST_RELEASES_DOCKERFILE).digest == "digest3"


def test_refresh_replaces_a_result_of_the_first_release(build, own_cache):
    stale = store.remember(("steps", None, [[], [], []]), build("FROM scratch\nWORKDIR /stale"))
    assert build("FROM scratch").digest == stale.digest
    assert names_in(build("FROM scratch", refresh=True), "/") == []
    assert names_in(build("FROM scratch"), "/") == []
