"""Images from files."""

import gzip
import io
import shutil
import subprocess
import tarfile

import pytest

import agentenv
from agentenv.cli import main
from agentenv.images import bootstrap, minimal, oci
from agentenv.images.formats.archives import read_tar, tar_chunks
from tests.images.layers import assert_is_the_layouts_image, minimal_tar, skopeo_copy, tar_of
from tests.support import start_python

pytestmark = pytest.mark.usefixtures("own_cache")


def test_an_oci_layout_keeps_its_settings_and_applies_its_whiteouts(layout):
    assert_is_the_layouts_image(layout)
    with pytest.raises(agentenv.ImageError, match="The tags are: v1"):
        agentenv.Sandbox(f"{layout}#v2")


@pytest.mark.parametrize(
    "target",
    [
        ["docker-archive:{}:example:v1"],
        ["--dest-compress-format=zstd", "--dest-compress", "oci-archive:{}:v1"],
    ],
    ids=["docker save", "zstd"],
)
def test_an_archive_of_an_image(layout, tmp_path, target):
    archive = tmp_path / "ïmage one.tar"
    skopeo_copy(f"oci:{layout}:v1", f"dir:{tmp_path}/plain", "--dest-decompress")
    skopeo_copy(f"dir:{tmp_path}/plain", *(word.format(archive) for word in target))
    assert_is_the_layouts_image(archive)


def test_a_tarball_and_a_folder_are_roots(tmp_path):
    tarball, folder = tmp_path / "root.tar.gz", tmp_path / "root"
    tarball.write_bytes(gzip.compress(minimal_tar(tarball).read_bytes(), 1))
    folder.mkdir()
    subprocess.run(["tar", "-xf", tarball, "-C", folder], check=True)
    for source, word in [(tarball, ""), (folder, "one"), (folder, "two")]:
        (folder / "opt/word").write_text(word)
        with agentenv.Sandbox(source) as box:
            assert box.run("cat /opt/word 2>&-; echo .").output == f"{word}.\n"

    tarball.write_bytes(tarball.read_bytes()[:-5000])
    with pytest.raises(agentenv.ImageError, match="damaged"):
        agentenv.Sandbox(tarball)


def test_no_entry_leaves_its_root(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("secret")
    archive = tmp_path / "hostile.tar"
    entries = {
        f"{'../' * 30}{outside}/dots": "x",
        f"{outside}/absolute": "x",
        "link": (tarfile.SYMTYPE, str(outside)),
        "link/through": "x",
        "up": (tarfile.SYMTYPE, f"{'../' * 30}{outside}"),
        "up/secret": "overwritten",
        "disk": (tarfile.BLKTYPE, ""),
    }
    tar_of(tmp_path / "entries.tar", entries)
    minimal_tar(archive)
    subprocess.run(["tar", "-Af", archive, tmp_path / "entries.tar"], check=True)
    with agentenv.Sandbox(archive) as box:
        assert (
            box.run(f"echo $(ls {outside}); ls /disk 2>&-").output
            == "absolute dots secret through\n"
        )
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("secret", "secret")]


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({"stolen": (tarfile.LNKTYPE, "/etc/passwd")}, "hard link .* which is no file"),
        ({"a": (tarfile.SYMTYPE, "a"), "a/b": ""}, "loop of symlinks"),
        ({"a/" * 300 + "b": ""}, "under 256 levels"),
        ({"a": "", "a/b": ""}, "not a directory"),
    ],
)
def test_an_impossible_entry_is_named(tmp_path, entries, complaint):
    with pytest.raises(agentenv.ImageError, match=complaint):
        read_tar(tar_of(tmp_path / "bad.tar", entries))


def test_an_index_gives_this_hosts_architecture():
    def offer(*architectures):
        return [{"platform": {"os": "linux", "architecture": each}} for each in architectures]

    assert oci.choose_manifest(offer("s390x", oci.ARCHITECTURE)) == offer(oci.ARCHITECTURE)[0]
    with pytest.raises(agentenv.ImageError, match="offers linux/s390x"):
        oci.choose_manifest(offer("s390x"))


def test_an_alias_serves_every_spelling_of_a_reference(layout, image_command, capsys):
    image_command("alias", "localhost:1/ubuntu", layout)
    assert_is_the_layouts_image("localhost:1/ubuntu:latest")
    image_command("alias", "one", "two")
    assert main(["image", "alias", "two", "one"]) == 1
    assert "leads back to itself" in capsys.readouterr().err
    image_command("alias", "one")
    assert image_command("list")["aliases"] == {"localhost:1/ubuntu": str(layout)}


def test_two_processes_that_import_one_image_both_get_it_whole(layout):
    code = f"import agentenv; print(agentenv.Sandbox({str(layout)!r}).run('cat kept').output)"
    processes = [start_python(code) for _ in range(2)]
    assert [process.communicate()[0] for process in processes] == ["kept\n\n"] * 2


def test_minimal_stores_a_program_with_many_names_once(tmp_path, monkeypatch):
    shutil.copy("/bin/cat", tmp_path / "coreutils")
    for name in ("cat", "ls", "tac"):
        (tmp_path / name).hardlink_to(tmp_path / "coreutils")
    find = minimal._find
    monkeypatch.setattr(
        minimal, "_find", lambda n: tmp_path / n if (tmp_path / n).exists() else find(n)
    )
    with tarfile.open(fileobj=io.BytesIO(b"".join(tar_chunks(minimal.assemble())))) as archive:
        links = [archive.getmember(f"usr/bin/{name}").linkname for name in ("cat", "ls", "tac")]
    assert links == ["", "usr/bin/cat", "usr/bin/cat"]


@pytest.mark.parametrize(
    ("suite", "package"), [("stable", "debian-archive-keyring"), ("noble", "ubuntu-keyring")]
)
def test_another_distributions_missing_keys_are_named(
    own_cache, tmp_path, monkeypatch, suite, package
):
    monkeypatch.setattr(bootstrap, "_KEYRINGS", tmp_path)
    with pytest.raises(agentenv.HostError, match=f"needs the package {package}"):
        bootstrap.bootstrap(suite)
