"""The cffi binding of the blocking, per-machine calls. Its declarations are the C headers."""

from pathlib import Path

from cffi import FFI

HEADERS = [
    "wire.h",
    "host/link.h",
    "host/process.h",
    "host/firecracker.h",
    "host/kernel.h",
    "host/pump.h",
]
SOURCES = ["link", "process", "firecracker", "http", "kernel", "pump"]

ffi = FFI()
for header in HEADERS:
    lines = (Path("csrc") / header).read_text().splitlines()
    ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))

ffi.set_source(
    "agentenv._core.host",
    "\n".join(f'#include "{header}"' for header in HEADERS),
    sources=[f"csrc/host/{name}.c" for name in SOURCES],
    include_dirs=["csrc"],
)
