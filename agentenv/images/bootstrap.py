"""Makes a Debian or Ubuntu root with mmdebstrap, from this host's own apt sources."""

import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from agentenv.errors import HostError, ImageError
from agentenv.images import store
from agentenv.images.archives import read_tar
from agentenv.images.image import Image, Settings

_WORD = re.compile(r"[a-z0-9][a-z0-9+.-]*")

_DEBIAN_SUITES = [
    "bullseye",
    "bookworm",
    "trixie",
    "forky",
    "duke",
    "oldstable",
    "stable",
    "testing",
    "unstable",
    "sid",
]

_UBUNTU_KEYS = Path("/usr/share/keyrings/ubuntu-archive-keyring.gpg")

_OPTIONS = [
    "--mode=unshare",  # As root too, so that its mounts are never the host's.
    "--variant=apt",
    "--format=tar",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=force-unsafe-io",
]


def host_suite() -> str:
    return platform.freedesktop_os_release().get("VERSION_CODENAME", "stable")


def _host_sources(suite: str) -> list[str]:
    """This host's sources for the suite's distribution. With none, mmdebstrap takes its own."""
    if not shutil.which("apt-get"):
        return []
    fields = "$(REPO_URI) $(RELEASE) $(COMPONENT) $(ORIGIN)"
    argv = ["apt-get", "indextargets", "--format", fields, "Identifier: Packages"]
    listed = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
    origin = "Debian" if suite in _DEBIAN_SUITES else "Ubuntu"
    rows = [row[:3] for line in listed.splitlines() if (row := line.split())[3:] == [origin]]
    if suite != host_suite():
        rows = [[uri, suite, part] for uri, release, part in rows if release == host_suite()]
    return list(dict.fromkeys(f"deb {' '.join(row)}" for row in rows))


def _run(suite: str, packages: Sequence[str], target: Path) -> None:
    if not shutil.which("mmdebstrap"):
        raise HostError("Bootstrapping an image needs mmdebstrap: install that package")
    included = [f"--include={','.join(packages)}"] * bool(packages)
    if suite not in _DEBIAN_SUITES:
        if not _UBUNTU_KEYS.exists():
            raise HostError(f"Taking {suite} for Ubuntu's, which needs the package ubuntu-keyring")
        included += ["--components=main,universe", f"--keyring={_UBUNTU_KEYS}"]
    argv = ["mmdebstrap", *_OPTIONS, *included, suite, str(target), *_host_sources(suite)]
    # On a terminal it draws its own progress bars.
    output = None if sys.stderr.isatty() else subprocess.PIPE
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=output, check=False
    )
    if done.returncode:
        said = (done.stderr or b"").decode(errors="replace")[-2000:]
        raise ImageError(f"mmdebstrap could not make {suite}. {said}".strip())


def bootstrap(suite: str, packages: Sequence[str] = (), *, refresh: bool = False) -> Image:
    """An empty `suite` is the host's own release. So is "debian", if the host is Debian."""
    if suite == "debian":
        suite = host_suite() if host_suite() in _DEBIAN_SUITES else "stable"
    suite = suite or host_suite()
    for word in (suite, *packages):
        if not isinstance(word, str) or not _WORD.fullmatch(word):
            raise ImageError(f"{word!r:.80} is no name of a suite or a package")

    def make() -> Image:
        with store.workshop() as place:
            _run(suite, packages, place / "root.tar")
            tree = read_tar(place / "root.tar")
            for path in ("/etc/hostname", "/etc/resolv.conf"):  # They are copies of the host's.
                tree.remove(path)
            return store.add(tree, Settings())

    label = "" if packages else f"debootstrap:{suite}"
    return store.cached(("bootstrap", suite, tuple(packages)), make, label=label, refresh=refresh)
