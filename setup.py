"""Builds the extensions and the static guest agent. The rest is in pyproject.toml.

`python setup.py build_ext --inplace` compiles only what has changed.
"""

import hashlib
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=gnu11", "-O2", "-D_GNU_SOURCE=1", "-Wall", "-Wextra"]
if os.environ.get("AGENTENV_WERROR"):
    FLAGS.append("-Werror")

COMPILER = shlex.split(os.environ.get("CC", "cc"))
STATIC_LIBC = (
    "\nIt needs the static C library: libc6-dev on Debian and Ubuntu, glibc-static on Fedora."
)


def headers(*folders: str) -> list[Path]:
    return sorted(path for folder in folders for path in Path().glob(f"{folder}/*.h"))


def make(target: Path, inputs: list[Path], *arguments: str | Path) -> Path:
    """Run the compiler, unless the target is newer than its inputs."""
    if target.exists() and all(path.stat().st_mtime < target.stat().st_mtime for path in inputs):
        return target
    command = [*COMPILER, *FLAGS, *map(str, arguments), "-o", str(target)]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        hint = STATIC_LIBC if "-static" in command and "-lc" in done.stderr else ""
        raise SystemExit(f"{shlex.join(command)}\n{done.stderr}The build failed.{hint}")
    print(done.stderr, end="")
    return target


def build_guest_agent(temporary: Path) -> Path:
    folder = temporary / hashlib.sha256(repr([COMPILER, FLAGS]).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    sources = sorted(Path("csrc/preload").glob("*.c"))
    # Nothing that ties it to this C library: it is loaded by the image's bash.
    flags = ["-shared", "-fPIC", "-s", "-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]
    library = make(
        folder / "preload.so", [*sources, *headers("csrc", "csrc/preload")], *flags, *sources
    )

    def compile_one(source: Path) -> Path:
        inputs = [source, library, *headers("csrc", "csrc/guest/**")]
        embedded = f'-DPRELOAD_LIBRARY="{library}"'
        target = folder / f"{source.parent.name}-{source.stem}.o"
        return make(target, inputs, embedded, "-Icsrc/guest", "-Wmissing-prototypes", "-c", source)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        objects = list(workers.map(compile_one, sorted(Path("csrc/guest").glob("*/*.c"))))
    return make(
        folder / "guest-agent", [*objects, *Path("csrc/guest").iterdir()], "-static", "-s", *objects
    )


class BuildWithGuestAgent(build_ext):
    def build_extension(self, ext: Extension) -> None:
        ext.extra_compile_args = [*FLAGS, "-fvisibility=hidden"]
        ext.depends = list(map(str, headers("csrc", "csrc/host")))
        super().build_extension(ext)

    def run(self) -> None:
        super().run()
        target = Path(self.get_ext_fullpath("agentenv._core.batch")).with_name("guest-agent")
        self.copy_file(str(build_guest_agent(Path(self.build_temp))), str(target))


def extension(name: str, *c_files: str) -> Extension:
    sources = [f"src/{name}.pyx", *(f"csrc/host/{file}.c" for file in c_files)]
    return Extension(f"agentenv._core.{name}", sources=sources, include_dirs=["csrc"])


EXTENSIONS = [
    extension("batch", "mux", "link", "kernel"),
    extension(
        "jobs",
        "job",
        "launch_namespace",
        "launch_firecracker",
        "firecracker",
        "http",
        "link",
        "kernel",
    ),
]

setup(
    ext_modules=cythonize(EXTENSIONS, include_path=["src"], build_dir="build", quiet=True),
    cffi_modules=["src/build_host.py:ffi"],
    cmdclass={"build_ext": BuildWithGuestAgent},
)
