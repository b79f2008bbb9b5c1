"""Dockerfiles, built for real on top of `minimal`."""

import hashlib
import json
import secrets
import textwrap

import pytest

import agentenv
from agentenv._host.network_rules import Allowlist
from agentenv.builder.context import Ignored
from agentenv.builder.download import download
from agentenv.builder.words import expand
from agentenv.cli import main
from tests.images import fronts
from tests.images.layers import tar_of
from tests.support import free_port, write_files

front, waits = fronts.front, fronts.waits
BASE = "FROM agentenv/minimal\n"


@pytest.fixture
def look(own_cache, tmp_path):
    """Builds a Dockerfile, and returns a command's output in the result."""

    def look(dockerfile, command, files=(), **options):
        write_files(tmp_path, {"Dockerfile": BASE + textwrap.dedent(dockerfile), **dict(files)})
        with agentenv.Sandbox(tmp_path, **options) as box:
            return box.run(command).output

    return look


@pytest.mark.slow
@pytest.mark.heavy_when_emulated
@pytest.mark.timeout(900)
def test_run_steps_change_files_on_either_backend(backend, tmp_path):
    dockerfile = f"""\
        FROM agentenv/minimal
        COPY seed /opt/
        WORKDIR /work
        RUN cat /opt/seed >a && echo {secrets.token_hex()} >>a && ln a b && ln -s a c \\
            && rm /usr/bin/tac /opt/seed && rmdir /home
        RUN head -c 3M /dev/zero | tr '\\0' x >large; sleep 999 &
    """
    write_files(tmp_path, {"Dockerfile": dockerfile, "seed": "sown\n"})
    with agentenv.Sandbox(tmp_path, backend=backend, mem_size_mib=256) as box:
        command = (
            "head -1 c; stat -c %h b; tr -cd x <large | wc -c; ls -d /usr/bin/tac /home /opt/* 2>&-"
        )
        assert box.run(command).output == f"sown\n2\n{3 << 20}\n"


def test_variables_arguments_and_continued_lines(look):
    dockerfile = """
        ARG WHO=world UNSET
        ENV A="two words" B=${WHO}s C=${UNSET:-fallback} \\
            # a comment in between
            D='$WHO' PATH=/opt:$PATH
        env OLD style with  spaces
        WORKDIR /a
        WORKDIR $WHO
        RUN echo "$WHO" \\
            "$B" >note
        RUN ["touch", "$A"]
        SHELL ["/bin/bash", "-euc"]
        RUN echo $- >flags
        EXPOSE 80
        VOLUME /data
    """
    command = 'echo "$A|$B|$C|$D|$OLD|$WHO|$PWD"; cat note; grep -c e flags; ls -d * /data;'
    command += "type -t submit"
    assert look(dockerfile, command).splitlines() == [
        "two words|worlds|fallback|$WHO|style with  spaces||/a/world",
        *["world worlds", "1", "$A", "/data", "flags", "note", "file"],
    ]


def test_copy_and_add(look, tmp_path):
    tar_of(tmp_path / "packed.tar", {"inner/file": "x", "../../up": "x"})
    files = {
        "a.txt": "",
        "b.txt": "",
        "src/x/y": "",
        "src/x/y.log": "",
        "src/keep.log": "",
        "a b": "",
    }
    files[".dockerignore"] = "**/*.log\n!src/keep.log\n"
    dockerfile = """
        WORKDIR /w
        COPY *.txt none* texts/
        COPY --chmod=700 a.txt renamed
        COPY src .
        COPY ["a b", "packed.tar", "./"]
        ADD packed.tar unpacked
        COPY src/x /bin
    """
    assert look(
        dockerfile, "find . -type f | sort; stat -c %a renamed; ls /usr/bin/y", files
    ).splitlines() == [
        *["./a b", "./keep.log", "./packed.tar", "./renamed", "./texts/a.txt", "./texts/b.txt"],
        *["./unpacked/inner/file", "./unpacked/up", "./x/y", "700", "/usr/bin/y"],
    ]


def test_here_documents(look):
    dockerfile = """
        ARG WHO=world
        COPY <<ONE <<"TWO" /app/
        "$WHO"
        ONE
        # $WHO
        TWO
        RUN << END
        cd /app
        echo plain >>ONE
        END
        RUN <<END
        #!/usr/bin/awk -f
        BEGIN { print "awk" >"/app/three" }
        END
        RUN cat <<- END >/app/four && echo "<<NOT" $((1 << 2)) >>/app/four
        \tindented $WHO
        \tEND
        RUN --mount=type=cache,target=/cache cat >/cache/x << 'END'
        spaced
        END
    """
    expected = '"world"\nplain\n# $WHO\nawk\nindented world\n<<NOT 4\nspaced\n'
    assert look(dockerfile, "cat ONE TWO three four /cache/x; ls /dev/shm") == expected


def test_stages_and_the_cache(look, tmp_path, capsys):
    dockerfile = """
        RUN false
        FROM agentenv/minimal AS maker
        ARG WORD=plain
        RUN echo $WORD $SRANDOM >/made
        FROM agentenv/minimal
        COPY --from=maker /made /app/
        COPY note /app/
    """
    first = look(dockerfile, "cat made note; ls /made 2>&-", {"note": "one"})
    assert first.startswith("plain ")
    assert look(dockerfile, "cat made note", {"note": "two"}) == first.replace("one", "two")

    flags = ["--target=maker", "--build-arg=WORD=given", "--json"]
    assert main(["image", "build", str(tmp_path), *flags]) == 0
    with agentenv.Sandbox(json.loads(capsys.readouterr().out)["id"]) as box:
        assert box.read("/made").startswith(b"given ")


@pytest.mark.parametrize("backend", ["namespace"])
def test_users_and_owners(look, many_ids):
    dockerfile = """
        RUN echo app:x:1234:65534::/home/app:/bin/sh >>/etc/passwd
        COPY --chown=app:nogroup Dockerfile /opt/
        USER app
        WORKDIR /home/app
        RUN touch mine
    """
    command = "id -un; echo $HOME; stat -c %u:%g mine /opt/*; touch /x 2>&- || echo denied"
    if many_ids:
        assert look(dockerfile, command) == "app\n/home/app\n1234:65534\n1234:65534\ndenied\n"
    else:
        with pytest.raises(agentenv.ImageError, match="maps only root"):
            look(dockerfile, command)


def test_add_of_a_url_obeys_the_builds_allowlist(look, site):
    write_files(site.folder, {"file": "fetched\n"})
    checksum = hashlib.sha256(b"fetched\n").hexdigest()
    dockerfile = f"ADD --checksum=sha256:{checksum} {site.url}/file /app/"
    with pytest.raises(agentenv.ImageError, match=r"403.*allowed_domains"):
        look(dockerfile, "", allowed_domains=["127.0.0.1"])
    assert site.requests == []
    assert look(dockerfile, "cat file", allowed_domains={"build": ["127.0.0.1"]}) == "fetched\n"
    write_files(site.folder, {"file": "swapped\n"})
    with pytest.raises(agentenv.ImageError, match="checksum"):
        look(dockerfile, "", allowed_domains={"build": ["127.0.0.1"]})


def test_add_of_a_url_outlasts_faults_but_not_a_refusal(front, waits, tmp_path):
    def add(url):
        return download(url, "", Allowlist.parse([server.host, closed]), tmp_path).read()

    server = front(fronts.says(503), fronts.serves(cut=10))
    unlisted, closed = front(), f"127.0.0.1:{free_port()}"
    assert add(server.url) == fronts.BLOB
    server.script.append(fronts.says(302, Location=unlisted.url))
    for url, complaint in {
        server.url: "403.*allowed_domains",
        f"https://{unlisted.host}": "403.*allowed_domains",
        f"http://{closed}": "502",
        f"https://{closed}": "502",
    }.items():
        with pytest.raises(agentenv.ImageError, match=complaint):
            add(url)
    assert (len(waits), unlisted.seen) == (2, [])


def test_a_checkout_made_on_windows_builds_the_same(own_cache, tmp_path):
    dockerfile = f"\ufeff{BASE}COPY gö.sh /\nRUN /gö.sh \\\n  >/out".replace("\n", "\r\n")
    write_files(
        tmp_path, {"Dockerfile": dockerfile.encode(), "gö.sh": b"#!/bin/sh\r\necho ran\r\n"}
    )
    with agentenv.Sandbox(tmp_path) as box:
        assert box.read("/out") == b"ran\n"


@pytest.mark.parametrize(
    ("dockerfile", "complaint"),
    [
        (
            "RUN true\nRUN echo oh no; exit 3\nCOPY Dockerfile /",
            r"Image \S+: line 3, RUN echo.*status 3:\noh no",
        ),
        ("RUN echo Could not resolve host; false", "open its hosts for the build"),
        ("ONBUILD RUN true", "ONBUILD is not supported"),
        ("COPPY a b", "did you mean COPY"),
        ("RUN --mount=type=ssh true", "--mount=type=ssh is not supported"),
        ("COPY --parents a b", "--parents is not supported"),
        ("ADD git@localhost:a.git /", "git repository is not supported"),
        ("COPY ../../../../etc/passwd /", "is not among the files"),
        ("COPY stolen /", "is not among the files"),
        ("COPY --from=/etc passwd /", "is a path"),
        ("COPY --chown=stranger Dockerfile /", "has no 'stranger'"),
        ("RUN <<END\ntrue", "never ends"),
        ("ENV A='open", "closing ' is missing"),
        ("ENV A=" + "${A:-" * 50 + "}" * 50, "nested more than"),
        ("ENV A=xx\n" + "ENV A=$A$A\n" * 40, "more than 128 KiB"),
        ("FROM --platform=linux/s390x scratch", "cannot be had"),
    ],
)
def test_what_cannot_be_built_is_named(look, tmp_path, dockerfile, complaint):
    (tmp_path / "stolen").symlink_to("/etc/passwd")
    with pytest.raises(agentenv.ImageError, match=complaint):
        look(dockerfile, "")


def test_expansion_is_the_shells():
    cases = {
        r"\$A": "$A",
        "$A.$B$": "a.$",
        "${A:+x}${E:+y}${E+z}": "xz",
        r'"a\b \"$A"': r'a\b "a',
        "${E-x}${B-$A}": "a",
    }
    assert {text: expand(text, {"A": "a", "E": ""}) for text in cases} == cases


def test_dockerignore_patterns_start_at_the_root():
    ignored = Ignored("# comment\n*.md\n/build/\ndocs/**/*.png\n!README.md")
    paths = ["a.md", "x/a.md", "README.md", "build/a/b", "x/build", "docs/a.png", "docs/a/b/c.png"]
    assert list(filter(ignored.hides, paths)) == [
        "a.md",
        "build/a/b",
        "docs/a.png",
        "docs/a/b/c.png",
    ]
