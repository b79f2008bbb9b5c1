"""`agentenv setup`, against servers and apt repositories that the tests make."""

import functools
import gzip
import hashlib
import http.server
import io
import lzma
import shutil
import struct
import subprocess
import tarfile
import threading
from pathlib import Path

import lz4.block
import pytest
import zstandard

import agentenv
from agentenv.images.firecracker import downloads, kernel, kernel_sources
from agentenv.machines.firecracker.host import find_firecracker, inspect_firecracker
from tests.images import fronts
from tests.support import free_port, write_files

front, waits = fronts.front, fronts.waits
ELF = b"\x7fELF" + bytes(range(256)) * 100


def lz4_legacy(data):
    block = lz4.block.compress(data, store_size=False)
    return b"\x02\x21\x4c\x18" + struct.pack("<I", len(block)) + block


def bzimage(compress):
    payload = compress(ELF) + struct.pack("<I", len(ELF))
    header = bytearray(1024)
    header[0x1F1], header[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<II", header, 0x248, 8, len(payload))
    return bytes(header) + bytes(8) + payload + b"the decompressor"


@pytest.mark.parametrize("compress", [lz4_legacy, zstandard.compress, lzma.compress, gzip.compress])
def test_the_elf_comes_out_of_any_distributions_bzimage(tmp_path, compress):
    (tmp_path / "vmlinuz").write_bytes(bzimage(compress))
    assert kernel.read_vmlinux(tmp_path / "vmlinuz") == ELF


def test_what_is_no_kernel_is_refused(tmp_path):
    (tmp_path / "vmlinuz").write_bytes(b"hello")
    with pytest.raises(agentenv.HostError, match="neither"):
        kernel.read_vmlinux(tmp_path / "vmlinuz")


def build_package(repository, name, depends, files):
    tree = repository.parent / name
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: x\n"
    control += f"Depends: {depends}\n" * bool(depends)
    for path, content in {"DEBIAN/control": control.encode(), **files}.items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_bytes(content)
    package = repository / f"{name}.deb"
    subprocess.run(["dpkg-deb", "--build", tree, package], check=True, capture_output=True)
    data = package.read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    return f"{control}Filename: {package.name}\nSize: {len(data)}\nSHA256: {digest}\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield tmp_path / "served", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")
def test_the_kernel_comes_from_packages_laid_out_as_ubuntus_are(server, tmp_path, monkeypatch):
    repository, url = server

    def module(needs):
        return zstandard.compress(b"\x7fELF\0depends=" + needs + b"\0")

    modules = {
        "lib/modules/6.8/net/vmw_vsock_virtio_transport.ko.zst": module(b"vsock"),
        "lib/modules/6.8/net/vsock.ko.zst": module(b""),
        "lib/modules/6.8/fs/unwanted.ko.zst": module(b""),
    }
    image = {"boot/vmlinuz-6.8": bzimage(zstandard.compress)}
    index = [
        build_package(repository, "linux-image-virtual", "linux-image-6.8-generic", {}),
        build_package(
            repository, "linux-image-6.8-generic", "kmod, linux-modules-6.8-generic", image
        ),
        build_package(repository, "linux-modules-6.8-generic", "", modules),
    ]
    (repository / "Packages").write_text("\n".join(index))
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/sources.list").write_text(f"deb [trusted=yes] {url} ./\n")
    (tmp_path / "apt.conf").write_text(f'Dir::Etc "{tmp_path}/etc";\n')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("AGENTENV_HOME", str(tmp_path / "cache"))

    vmlinux = downloads.install_kernel()
    assert vmlinux.read_bytes() == ELF
    ordered = kernel.read_modules(kernel.modules_for(vmlinux))
    assert list(ordered) == ["vsock", "vmw_vsock_virtio_transport"]


def test_a_release_is_installed_only_if_it_matches_its_hash(server, tmp_path):
    folder, url = server
    with tarfile.open(folder / "release.tgz", "w:gz") as archive:
        entry = tarfile.TarInfo("release/firecracker")
        entry.size = len(ELF)
        archive.addfile(entry, io.BytesIO(ELF))
    digest, target = (
        hashlib.sha256((folder / "release.tgz").read_bytes()).hexdigest(),
        tmp_path / "fc",
    )

    with pytest.raises(agentenv.HostError, match="not the pinned"):
        downloads.fetch_members(f"{url}/release.tgz", "0" * 64, ["firecracker"], target)
    with pytest.raises(agentenv.HostError, match=r"404.*--firecracker-archive"):
        downloads.fetch_members(f"{url}/missing.tgz", digest, ["firecracker"], target)
    assert not target.exists()
    downloads.fetch_members(f"{url}/release.tgz", digest, ["firecracker"], target)
    program = target / "firecracker"
    assert (program.read_bytes(), program.stat().st_mode & 0o777) == (ELF, 0o755)


def test_a_download_outlasts_faults_but_not_being_offline(front, waits, tmp_path):
    with pytest.raises(agentenv.HostError, match=r"refused.*--firecracker-archive"):
        downloads._download(f"http://127.0.0.1:{free_port()}/release.tgz", tmp_path / "file")
    assert not waits
    storage = front(fronts.says(503), fronts.serves(cut=90_000), fronts.resets)
    server = front(usual=fronts.says(302, Location=storage.url))
    assert downloads._download(server.url, tmp_path / "file") == (
        hashlib.sha256(fronts.BLOB).hexdigest()
    )
    assert (tmp_path / "file").read_bytes() == fronts.BLOB
    assert storage.sent("Range")[-1] == "bytes=90000-"


BUILT_IN = b"kernel/drivers/virtio_mmio.ko\nvirtio_blk.ko\nsquashfs.ko\next4.ko\n"
MODULES = {
    "lib/modules/6.8/modules.builtin": BUILT_IN,
    "lib/modules/6.8/kernel/overlay.ko.xz": lzma.compress(ELF),
    "lib/modules/6.8/kernel/vmw_vsock_virtio_transport.ko": ELF,
}


def installed_modules():
    assert downloads.installed_kernel().read_bytes() == ELF
    return sorted(kernel.read_modules(kernel.modules_for(downloads.installed_kernel())))


@pytest.mark.parametrize("form", ["debs", "tar", "folder", "vmlinuz", "beside its modules"])
def test_a_kernel_comes_from_the_users_files_with_no_apt(tmp_path, own_cache, monkeypatch, form):
    image = {"boot/vmlinuz-6.8": bzimage(gzip.compress)}
    root = write_files(tmp_path / "root", image | MODULES)
    (tmp_path / "debs").mkdir()
    build_package(tmp_path / "debs", "image", "", image)
    build_package(tmp_path / "debs", "modules", "", MODULES)
    beside = {"vmlinuz": image["boot/vmlinuz-6.8"], "modules.dep": b""}
    sources = {
        "debs": lambda: sorted((tmp_path / "debs").iterdir()),
        "tar": lambda: [Path(shutil.make_archive(tmp_path / "linux.pkg", "xztar", root))],
        "folder": lambda: [root],
        "vmlinuz": lambda: [kernel_sources.host_kernel(root, "6.8")],
        "beside its modules": lambda: [write_files(root / "lib/modules/6.8", beside) / "vmlinuz"],
    }[form]()
    write_files(own_cache, {"kernel/vmlinux": "an older one"})
    monkeypatch.setenv("PATH", "")
    downloads.install_kernel(sources)
    assert installed_modules() == ["overlay", "vmw_vsock_virtio_transport"]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"vmlinux": ELF + b"Linux version 5.4.0-1"}, r"is Linux 5\.4.*5\.10 or later.*--kernel"),
        (
            {"vmlinux": ELF, "modules.builtin": BUILT_IN},
            "lacks vmw_vsock_virtio_transport, overlay",
        ),
        ({"README": b""}, "one vmlinuz or vmlinux in given, not 0"),
        ({"": b"\xed\xab\xee\xdb"}, "rpm2cpio"),
        ({"": b"!<arch>\ndebian"}, "damaged"),
        ({"": b"<html>"}, "damaged, or no tar"),
        ({}, "No such file"),
    ],
)
def test_a_kernel_that_cannot_serve_is_refused_and_the_old_one_stays(
    tmp_path, own_cache, files, complaint
):
    write_files(tmp_path / "given", files)
    write_files(own_cache, {"kernel/vmlinux": "an older one"})
    with pytest.raises(agentenv.HostError, match=complaint):
        downloads.install_kernel([tmp_path / "given"])
    assert downloads.installed_kernel().read_text() == "an older one"


def test_with_no_apt_and_no_kernel_of_the_hosts_the_way_out_is_named(tmp_path):
    with pytest.raises(agentenv.HostError, match=r"no apt.*vmlinuz-6\.8.*setup --kernel FILE"):
        kernel_sources.host_kernel(tmp_path, "6.8")


def test_a_newer_release_is_installed_by_its_hash_and_then_used(tmp_path, own_cache, monkeypatch):
    def install(version, sha256=None):
        script = f"#!/bin/sh\necho Firecracker v{version}\n"
        files = {f"{name}-v{version}-x86_64": script for name in ("firecracker", "jailer")}
        folder = write_files(
            tmp_path / version, {f"firecracker-v{version}-x86_64.debug": "", **files}
        )
        archive = Path(shutil.make_archive(folder, "gztar", folder))
        sha256 = sha256 or hashlib.sha256(archive.read_bytes()).hexdigest()
        downloads.install_other_firecracker(archive, sha256, inspect_firecracker)

    monkeypatch.delenv("AGENTENV_FIRECRACKER", raising=False)
    install("1.18.0")
    install("1.12.1")
    with pytest.raises(agentenv.HostError, match="--firecracker-sha256"):
        install("1.19.0", "0" * 64)
    with pytest.raises(agentenv.HostError, match="can lose vsock"):
        install("1.16.0")
    downloads.install_firecracker()  # It has no need to download the pinned one.
    found = find_firecracker()
    assert (found.version, found.dirty_tracking_field) == ((1, 18, 0), "track_dirty_pages")
    assert found.jailer.name == "jailer-v1.18.0-x86_64"
