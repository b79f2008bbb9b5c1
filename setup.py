"""Builds the two extensions and the static guest agent. The rest is in pyproject.toml."""

import os
import shlex
import subprocess
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=gnu11", "-O2", "-D_GNU_SOURCE=1", "-Wall", "-Wextra"]
if os.environ.get("AGENTENV_WERROR"):
    FLAGS.append("-Werror")

HEADERS = sorted(map(str, Path("csrc").rglob("*.h")))


class BuildWithGuestAgent(build_ext):
    def build_extension(self, ext: Extension) -> None:
        ext.extra_compile_args = [*FLAGS, "-fvisibility=hidden"]
        ext.depends = HEADERS
        super().build_extension(ext)

    def run(self) -> None:
        super().run()
        target = Path(self.get_ext_fullpath("agentenv._core.batch")).with_name("guest-agent")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        sources = sorted(map(str, Path("csrc/guest").glob("*.c")))
        command = [*compiler, *FLAGS, "-static", "-s", *sources, "-o", str(target)]
        if subprocess.run(command, check=False).returncode:
            raise SystemExit(
                "The guest agent did not build. It needs the static C library: "
                "libc6-dev on Debian and Ubuntu, glibc-static on Fedora."
            )


batch = Extension(
    "agentenv._core.batch",
    sources=["src/batch.pyx", "csrc/host/mux.c", "csrc/host/link.c"],
    include_dirs=["csrc"],
)

setup(
    ext_modules=cythonize([batch], include_path=["src"], build_dir="build"),
    cffi_modules=["src/build_host.py:ffi"],
    cmdclass={"build_ext": BuildWithGuestAgent},
)
