"""Turns a stock kernel into what Firecracker boots: an ELF image and an initramfs."""

import functools
import lzma
import re
import stat
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from agentenv._host.storage import file_stamp
from agentenv.errors import HostError
from agentenv.images.recipe import read_recipe

_ELF = b"\x7fELF"
_LZ4_LEGACY = b"\x02\x21\x4c\x18"
_LZ4_BLOCK = 8 << 20
_OLDEST = (5, 10)

# Beside an installed kernel, so that no start need search it.
FEATURES_FILE = "agentenv-features"

# The module of each, and a text that is in the kernel itself only if that is built in.
_FEATURES = {
    "erofs": ("erofs", b"erofs_inode\0"),
    "pmem": ("virtio_pmem", b"virtio-pmem\0"),
    "balloon": ("virtio_balloon", b"virtio_balloon\0"),
    "veth": ("veth", b"Peer MTU is too large to set XDP\0"),
}


def _lz4_blocks(data: bytes) -> Iterator[bytes]:
    import lz4.block

    at = len(_LZ4_LEGACY)
    while at + 4 < len(data):  # The last four bytes are the kernel's own note of its size.
        (size,) = struct.unpack_from("<I", data, at)
        yield lz4.block.decompress(data[at + 4 : at + 4 + size], uncompressed_size=_LZ4_BLOCK)
        at += 4 + size


def _decompress(data: bytes) -> bytes:
    """Undo any compression that distributions use for kernels and modules."""
    import zstandard

    if data.startswith(_LZ4_LEGACY):
        return b"".join(_lz4_blocks(data))
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return zstandard.ZstdDecompressor().decompressobj().decompress(data)
    if data.startswith(b"\xfd7zXZ"):
        return lzma.LZMADecompressor().decompress(data)
    if data.startswith(b"\x1f\x8b"):
        return zlib.decompressobj(wbits=31).decompress(data)
    return data


def read_vmlinux(path: Path) -> bytes:
    """The ELF kernel in a bzImage, or the file itself if it is one."""
    data = path.read_bytes()
    if data[0x202:0x206] == b"HdrS":
        offset, length = struct.unpack_from("<II", data, 0x248)
        start = (data[0x1F1] + 1) * 512 + offset
        try:
            data = _decompress(data[start : start + length])
        except Exception as error:  # Each library has errors of its own.
            raise HostError(f"The kernel {path} is damaged: {error}") from error
    if not data.startswith(_ELF):
        raise HostError(f"{path} is neither an ELF vmlinux nor a bzImage that we can unpack")
    banner = re.search(rb"Linux version (\d+)\.(\d+)", data)
    if banner and (version := (int(banner[1]), int(banner[2]))) < _OLDEST:
        raise HostError(
            f"The guest kernel {path.name} is Linux {version[0]}.{version[1]}, and guests need "
            "5.10 or later. Bring a newer kernel's package, and run `agentenv setup --kernel FILE`."
        )
    return data


def _module_name(path: str | Path) -> str:
    return Path(path).name.split(".")[0].replace("-", "_")


def read_modules(*folders: Path, with_pmem: bool = True) -> dict[str, bytes]:
    """The recipe's modules under the folders, each after those that it depends on."""
    files = {_module_name(path): path for folder in folders for path in folder.rglob("*.ko*")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name not in files:  # Built in, if it is no file.
            return
        module = _decompress(files[name].read_bytes())
        needs = re.search(rb"\0depends=([^\0]*)", module)
        for dependency in needs[1].decode().split(",") if needs else []:
            add(dependency.replace("-", "_"))
        ordered[name] = module

    recipe = read_recipe("kernel")
    pmem = recipe["pmem_modules"] if with_pmem else []
    for name in recipe["optional_modules"] + recipe["modules"] + pmem:
        add(name)
    return ordered


def missing_modules(modules: Collection[str], folders: Iterable[Path]) -> list[str]:
    """Those that are neither there nor built in. With no list of the latter, only a boot tells."""
    lists = [path for folder in folders for path in folder.rglob("modules.builtin")]
    had = {*modules, *(_module_name(line) for path in lists for line in path.read_text().split())}
    return [name for name in read_recipe("kernel")["modules"] if lists and name not in had]


def modules_for(kernel: Path) -> Path:
    """Where a kernel's modules are: beside it, or where a distribution installs them."""
    version = kernel.name.partition("-")[2]
    if version and (installed := kernel.parent.parent / "lib/modules" / version).is_dir():
        return installed
    return (
        kernel.parent if kernel.with_name("modules.dep").exists() else kernel.with_name("modules")
    )


def features_of(kernel: Path) -> frozenset[str]:
    """Those of `_FEATURES` that it has, as modules or built in."""
    with suppress(FileNotFoundError):
        return frozenset(kernel.with_name(FEATURES_FILE).read_text().split())
    return _features_of(file_stamp(kernel), modules_for(kernel))


@functools.cache
def _features_of(stamp: tuple[str, int, int], modules: Path) -> frozenset[str]:
    names = {_module_name(path) for path in modules.rglob("*.ko*")}
    found = {feature for feature, (module, _) in _FEATURES.items() if module in names}
    if len(found) < len(_FEATURES):
        code = read_vmlinux(Path(stamp[0]))
        found |= {feature for feature, (_, text) in _FEATURES.items() if text in code}
    return frozenset(found)


def release_of(kernel: Path) -> str:
    banner = re.search(rb"Linux version (\d\S+)", read_vmlinux(kernel))
    return banner[1].decode(errors="replace") if banner else ""


def write_initramfs(target: Path, agent: Path, modules: dict[str, bytes]) -> None:
    """Write a newc cpio archive with the guest agent as /init."""
    entries = [("init", stat.S_IFREG | 0o755, agent.read_bytes()), ("modules", stat.S_IFDIR, b"")]
    for order, (name, module) in enumerate(modules.items()):
        entries.append((f"modules/{order:02}-{name}", stat.S_IFREG, module))
    with target.open("wb") as archive:
        for inode, (name, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], start=1):
            fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
            header = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
            for part in (header, data):
                archive.write(part + bytes(-len(part) % 4))
