"""Makes a Debian or Ubuntu root with mmdebstrap, from this host's own apt sources."""

import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from agentenv._host.filetree import Node
from agentenv.errors import HostError, ImageError
from agentenv.images.cache import remote, store
from agentenv.images.cache.staging import Staging
from agentenv.images.formats.archives import read_tar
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

_KEYRINGS = Path("/usr/share/keyrings")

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


def _keyring(suite: str) -> Path:
    """A host has only its own distribution's keys, unless the other's package is installed."""
    is_debian = suite in _DEBIAN_SUITES
    origin, package = (
        ("Debian", "debian-archive-keyring") if is_debian else ("Ubuntu", "ubuntu-keyring")
    )
    if not (path := _KEYRINGS / f"{origin.lower()}-archive-keyring.gpg").exists():
        raise HostError(f"Taking {suite} for {origin}'s, which needs the package {package}")
    return path


def _run(suite: str, packages: Sequence[str], target: Path) -> None:
    included = [f"--keyring={_keyring(suite)}"]
    if not shutil.which("mmdebstrap"):
        raise HostError("Bootstrapping an image needs mmdebstrap: install that package")
    if packages:
        included.append(f"--include={','.join(packages)}")
    if suite not in _DEBIAN_SUITES:
        included.append("--components=main,universe")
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
        with Staging() as staging:
            _run(suite, packages, archive := staging.path / "root.tar")
            tree = read_tar(archive)
            # Both are copies of the host's. Each machine writes its own name.
            tree.remove("/etc/resolv.conf")
            tree.put("/etc/hostname", Node.file(b""))
            return store.add(tree, Settings())

    def shared_key() -> object:
        """The image lists the sources, so it would give away a login that one of them has."""
        sources = _host_sources(suite)
        return None if any("@" in each for each in sources) else (key, _OPTIONS, sorted(sources))

    key, label = ("bootstrap", suite, tuple(packages)), "" if packages else f"debootstrap:{suite}"
    return store.cached(
        key,
        lambda: remote.take_or_make(shared_key, make, refresh=refresh),
        label=label,
        refresh=refresh,
    )
