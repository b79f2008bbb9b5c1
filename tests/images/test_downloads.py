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

import lz4.block
import pytest
import zstandard

import agentenv
from agentenv.images import downloads, kernel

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
